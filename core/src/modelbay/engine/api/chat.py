"""`chat.completions.create`: the next message of a chat."""

import math
import random
import string

import attrs

from modelbay.engine.api.call import MAX_TOP_LOGPROBS, CompletionCall
from modelbay.engine.api.limits import check_total, read_truncation
from modelbay.engine.api.prompt import Chat, chat_prompt
from modelbay.engine.api.reading import ReplySettings, place_after, with_marks
from modelbay.engine.api.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    ChatMessage,
    FunctionCall,
    TokenLogprob,
    ToolCall,
    TopLogprob,
)
from modelbay.engine.api.tools.grammar import call_grammar
from modelbay.engine.api.tools.tool_set import ToolSet
from modelbay.engine.batching.job import Update
from modelbay.engine.decoding.generation import GenerationParams
from modelbay.engine.decoding.reply import ReplyState
from modelbay.engine.decoding.structure import Structure
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.reply.events import Event, merged
from modelbay.text.reply.format import ReplyFormat

_PROMPT_END = 32
"""How many of a prompt's last tokens to decode. They hold any marker that it may end with."""


class ChatCall(CompletionCall):
    OBJECTS = ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "chatcmpl")
        self._scored = fields.flag("logprobs")
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        if top and not self._scored:
            raise fields.error("top_logprobs", "needs logprobs to be true")
        params = self._read_params(fields, top_logprobs=top if self._scored else None)
        chat = Chat.read(fields)
        tool_set, structure = ToolSet.read(fields), Structure.read(fields)
        if tool_set:  # Little of a call is fixed, and a model writes it best in its own tokens.
            params = attrs.evolve(params, jump_forward=fields.flag("jump_forward"))
        budget = fields.integer(
            "thinking_token_budget", 0 if chat.rendering.forbids_thinking else -1, -1
        )
        kept = read_truncation(model, fields, params.max_tokens or 1)
        fields.only("modalities", ["text"])
        fields.finish()
        if tool_set and structure and not structure.schemas:
            raise fields.error(structure.param, "cannot be combined with tools")

        tokenizer, self._as_functions = model.tokenizer, bool(tool_set and tool_set.as_functions)
        format = tokenizer._traits.format(calls=tool_set is not None)
        controls = format.control_tokens(self._vocabulary, calls=tool_set is not None)
        params = self._constrained(params, tool_set, structure, format, controls)
        prefix = None if chat.rendering.continues else tokenizer._conversation.reply_prefix
        # If a grammar would forbid the format's reply prefix, that goes into the prompt instead.
        opening, prefix = (prefix or "", None) if params.verbatim else ("", prefix)
        prompt = chat_prompt(model, chat, tool_set.tools if tool_set else None, opening, kept)
        check_total(model, len(prompt.tokens) * self._n, "n")

        ending = tokenizer.decode(token for token in prompt.tokens[-_PROMPT_END:] if token >= 0)
        place = place_after(format, ending, chat.continued)
        bound = params.constraint is not None
        settings = ReplySettings(
            format=format, tool_set=tool_set, place=place, controls=controls, has_grammar=bound
        )
        own_stops = () if bound else tokenizer._stop_texts
        thinking = settings.thinking_rules(self._vocabulary, math.inf if budget == -1 else budget)
        params = attrs.evolve(
            params, stop_strings=[*params.stop_strings, *own_stops], thinking=thinking
        )
        new_text = self._text_streams(params, prefix, set(controls.values()))
        anywhere = {*with_marks(params.stop_strings), *own_stops}

        def new_reply() -> ReplyState:
            return ReplyState(new_text(), settings.new_parser(), anywhere, self._min_tokens)

        self._add_jobs(prompt.tokens, params, new_reply, prompt.pictures, prompt.system_tokens)
        self._calls = [0] * len(self.jobs)
        self._begun: set[int] = set()

    def _constrained(
        self,
        params: GenerationParams,
        tool_set: ToolSet | None,
        structure: Structure | None,
        format: ReplyFormat,
        controls: dict[str, int],
    ) -> GenerationParams:
        """Add the grammar for the request's tools or structured output.

        A grammar that only limits the reply to one call is optional, and is left out if it fails.
        """
        promised = structure is not None or (tool_set is not None and tool_set.guarantees_calls)
        try:
            if tool_set and (promised or not tool_set.parallel):
                structure = call_grammar(tool_set, format, controls, structure, params.jump_forward)
            constraint = self.model.constraint(structure)
        except RequestError:
            if promised:
                raise
            return params  # The parser reads only one call in any case.
        if structure is None:
            return params
        return attrs.evolve(
            params, constraint=constraint, checks=structure.checks, verbatim=not tool_set
        )

    def _choice(self, update: Update) -> ChatChoice:
        message = self._message(update.index, merged(update.events))
        message.role = "assistant"
        reason, stop = self._finish_reason(update), self._stop_reason(update)
        return ChatChoice(
            update.index, message, reason, self._logprobs(update), self._ids(update), stop
        )

    def _deltas(self, update: Update) -> list[ChatChunkChoice]:
        """A chunk for each event, so that none holds both thinking and text, or two calls."""
        index, is_first = update.index, update.index not in self._begun
        deltas = [self._message(index, [event]) for event in update.events]
        if not deltas and (is_first or update.scores or update.finish_reason or self._with_ids):
            deltas = [ChatMessage(None, "")]
        nothing = Update(index)
        choices = [
            ChatChunkChoice(index, delta, None, self._logprobs(own), self._ids(own))
            for delta, own in zip(deltas, [update, *[nothing] * len(deltas)], strict=False)
        ]
        if choices:
            choices[0].delta.role = "assistant" if is_first else None
            choices[-1].finish_reason = self._finish_reason(update)
            choices[-1].stop_reason = self._stop_reason(update)
            self._begun.add(index)
        return choices

    def _message(self, index: int, events: list[Event]) -> ChatMessage:
        calls: list[ToolCall] = []
        for kind, text in events:
            if kind == "call":
                calls.append(ToolCall(self._calls[index], _call_id(), FunctionCall(text, "")))
                self._calls[index] += 1
            elif kind == "arguments":
                if not calls:
                    calls.append(
                        ToolCall(self._calls[index] - 1, None, FunctionCall(None, ""), None)
                    )
                calls[-1].function.arguments += text
        content, thinking = (
            "".join(event.text for event in events if event.kind == kind) or None
            for kind in ("text", "thinking")
        )
        content = content or (None if calls else "")
        if self._as_functions and calls:
            return ChatMessage(None, content, None, thinking, thinking, calls[0].function)
        return ChatMessage(None, content, calls or None, thinking, thinking)

    def _finish_reason(self, update: Update) -> str | None:
        if update.finish_reason == "stop" and self._generation(update.index).reply.called:
            return "function_call" if self._as_functions else "tool_calls"
        return update.finish_reason

    def _logprobs(self, update: Update) -> ChatLogprobs | None:
        def describe(token: int, logprob: float) -> tuple[str, float, list[int]]:
            return self._token_text(token), logprob, list(self._vocabulary.token_bytes(token))

        entries = [
            TokenLogprob(*describe(s.token, s.logprob), [TopLogprob(*describe(*t)) for t in s.top])
            for s in update.scores
        ]
        return ChatLogprobs(entries) if self._scored else None


def _call_id() -> str:
    """Some templates accept an id only if it is nine letters and digits."""
    return "".join(random.SystemRandom().choices(string.ascii_letters + string.digits, k=9))
