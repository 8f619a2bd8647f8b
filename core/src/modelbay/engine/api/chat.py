"""`chat.completions.create`: the next message of a chat."""

import collections
import random
import string

import attrs

from modelbay.engine.api.call import MAX_TOP_LOGPROBS, CompletionCall
from modelbay.engine.api.limits import check_total
from modelbay.engine.api.prompt import Chat, chat_prompt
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
from modelbay.engine.api.tools.offer import Offer
from modelbay.engine.api.tools.parser import CallParser
from modelbay.engine.api.tools.syntax import call_grammar, marker_tokens
from modelbay.engine.batching.job import Update
from modelbay.engine.decoding.structure import Structure
from modelbay.engine.model import RunningModel
from modelbay.fields import Fields
from modelbay.text.stream import TextStream


class ChatCall(CompletionCall):
    OBJECTS = ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: RunningModel, fields: Fields) -> None:
        super().__init__(model, fields, "chatcmpl")
        self._scored = fields.flag("logprobs")
        top = fields.integer("top_logprobs", 0, 0, MAX_TOP_LOGPROBS)
        if top and not self._scored:
            raise fields.error("top_logprobs", "needs logprobs to be true")
        rules = self._read_rules(fields, top_logprobs=top if self._scored else None)
        chat = Chat.read(fields)
        offer, structure = Offer.read(fields), Structure.read(fields)
        fields.only("modalities", ["text"])
        fields.finish()

        conversation = model.tokenizer._conversation
        syntax, prefix = conversation.tool_syntax, conversation.reply_prefix
        markers = marker_tokens(syntax, self._vocabulary) if offer else {}
        if offer and structure and structure.schema is None:
            raise fields.error(structure.param, "cannot be combined with tools")
        if offer and (offer.required or offer.strict or not offer.parallel or structure):
            structure = call_grammar(
                offer, syntax, markers, structure.schema if structure else None
            )
        # Where a grammar leaves no room for the format's opening, the prompt takes it.
        opening = prefix if structure and not offer else ""
        prompt = chat_prompt(model, chat, offer.tools if offer else None, opening)
        stops = [*rules.stop_strings, *(() if structure else model.tokenizer._stop_texts)]
        rules = attrs.evolve(rules, constraint=model.constraint(structure), stop_strings=stops)

        def new_text() -> TextStream:
            strip = None if structure and not offer else prefix
            return TextStream(self._vocabulary, rules.stop_strings, strip, markers.values())

        check_total(model, len(prompt.tokens) * self._n, "n")
        self._add_jobs(prompt.tokens, rules, new_text, prompt.pictures, prompt.kept)
        self._parsers = [CallParser(syntax, offer.schemas) for _ in self.jobs] if offer else []
        self._calls: collections.Counter[int] = collections.Counter()
        self._begun: set[int] = set()

    def _choice(self, update: Update) -> ChatChoice:
        message, reason = self._message(update)
        return ChatChoice(update.index, message, reason, self._logprobs(update), self._ids(update))

    def _delta(self, update: Update) -> ChatChunkChoice | None:
        delta, reason = self._message(update)
        if update.index in self._begun:
            if not (delta.content or delta.tool_calls or update.scores or reason or self._with_ids):
                return None
            delta.role = None
        self._begun.add(update.index)
        return ChatChunkChoice(
            update.index, delta, reason, self._logprobs(update), self._ids(update)
        )

    def _message(self, update: Update) -> tuple[ChatMessage, str | None]:
        reason = update.finish_reason
        if not self._parsers:
            return ChatMessage("assistant", update.text), reason
        content, found = self._parsers[update.index].feed(update.text, final=reason is not None)
        numbered = enumerate(found, self._calls[update.index])
        calls = [ToolCall(number, _call_id(), FunctionCall(*call)) for number, call in numbered]
        self._calls[update.index] += len(calls)
        if reason == "stop" and self._calls[update.index]:
            reason = "tool_calls"
        return ChatMessage("assistant", content or (None if calls else ""), calls or None), reason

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
