"""Finds out how a chat template handles thinking and tools, by rendering probe chats."""

import functools
import json
import re
from collections.abc import Sequence

from modelbay.errors import PluginError, RequestError
from modelbay.json_types import Json, JsonObject
from modelbay.plugin import (
    Channels,
    ChatTemplate,
    Conversation,
    Message,
    Thinking,
    Tool,
    ToolSyntax,
    Vocabulary,
)
from modelbay.text.reply import call_inference as known
from modelbay.text.reply.format import TAG, ReplyFormat
from modelbay.text.variables import template_variables

_QUESTION, _THOUGHT, _ANSWER = "Is-it-high", "Let-me-see", "It-is-low"
_ASK: Message = {"role": "user", "content": _QUESTION}
_FUNCTION = {"name": known.NAME, "description": "A probe.", "parameters": known.PARAMETERS}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking", "content")
_USUAL_THINKING = (Thinking(), Thinking(start="[THINK]", end="[/THINK]"))
# Recognised by its tokens, since not every template of such a model writes past calls.
_PYTHON_LIST = ToolSyntax(start="<|tool_call_start|>", end="<|tool_call_end|>", form="python")
_NEAR_THOUGHT = re.compile(rf"(?P<start>(?:{TAG})[^<\[]{{0,16}}){_THOUGHT}(?P<end>\s*(?:{TAG})\s*)")


def with_thinking(message: Message, thinking: str, field: str) -> Message:
    """The message with `thinking` under `field`. For `content`, it becomes a content part."""
    if field != "content":
        return {**message, field: thinking}
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return {**message, "content": [{"type": "thinking", "thinking": thinking}, *parts]}


def _call(id: str, arguments: Json) -> JsonObject:
    return {"id": id, "type": "function", "function": {"name": known.NAME, "arguments": arguments}}


class TemplateTraits:
    """What a chat template does with thinking and tools. Each fact is probed on first use."""

    def __init__(
        self,
        render: ChatTemplate,
        conversation: Conversation,
        vocabulary: Vocabulary,
        stop_names: Sequence[str],
    ) -> None:
        self._render, self._conversation = render, conversation
        self._vocabulary, self._stop_names = vocabulary, stop_names

    def format(self, *, calls: bool) -> ReplyFormat:
        """The reply format. Without `calls`, the tool call syntax is not probed."""
        if isinstance(self.thinking, Channels):
            return ReplyFormat.of_channels(self.thinking)
        syntax = self._syntax if calls else None
        return ReplyFormat(thinking=self.thinking, calls=syntax or ToolSyntax())

    @functools.cached_property
    def thinking(self) -> Thinking | Channels | None:
        """How replies mark their thinking, or `None` if the model does not think."""
        if self._conversation.thinking or self._conversation.render is None:
            return self._conversation.thinking
        turn, usual = self._turn({"content": _ANSWER}), Channels()
        if usual.channel + usual.answer + usual.message + _ANSWER in turn:
            return usual
        found = _NEAR_THOUGHT.search(self._thinking_probe[1])
        if found and re.search("think|thought|reason", found["start"], re.IGNORECASE):
            return Thinking(start=found["start"], end=found["end"])
        prompts = self._text([_ASK], enable_thinking=True, thinking=True) + self._text([_ASK])
        for marks in _USUAL_THINKING:
            said = {"role": "assistant", "content": marks.start + _THOUGHT + marks.end + _ANSWER}
            history = self._text([_ASK, said, _ASK])
            is_dropped = _ANSWER in history and _THOUGHT not in history
            if marks.start in prompts or is_dropped or self._has_tokens(marks.start, marks.end):
                return marks
        return None

    @property
    def thinking_field(self) -> str | None:
        """The message field in which the template looks for an earlier turn's thinking."""
        return self._thinking_probe[0]

    @functools.cached_property
    def takes_text_beside_thinking(self) -> bool:
        """Whether the template accepts both text and thinking in a turn with a tool call."""
        said = {"content": _ANSWER, "tool_calls": self._calls(1)}
        return bool(self._turn(with_thinking(said, _THOUGHT, self.thinking_field or "reasoning")))

    @functools.cached_property
    def lists_tools(self) -> bool:
        """Whether the template lists the tools, and the model's calls can be parsed."""
        readable = isinstance(self.thinking, Channels) or self._syntax is not None
        return readable and known.NAME in self._text([_ASK], _TOOLS)

    @functools.cached_property
    def writes_calls(self) -> bool:
        """Whether the template renders past calls as the model writes them."""
        if isinstance(self.thinking, Channels):
            return known.NAME in self._probe_reply(1)
        return known.reads_back(self.format(calls=True), self._probe_reply(1), 1)

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether the template renders a tool's result."""
        return _ANSWER in self._text(self._exchange(known.IDS[0]), _TOOLS)

    @functools.cached_property
    def takes_any_id(self) -> bool:
        """Whether any call id is accepted. Some templates insist on nine letters and digits."""
        return not self.shows_results or bool(self._text(self._exchange("call_0123456789"), _TOOLS))

    @functools.cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether the template needs a call's arguments as a JSON string, and not as an object."""

        def shows(arguments: Json) -> bool:
            call = _call(known.IDS[0], arguments)
            return known.NAME in self._turn({"content": "", "tool_calls": [call]})

        return not shows(known.ARGUMENTS) and shows(json.dumps(known.ARGUMENTS))

    def takes(self, **variables: Json) -> bool:
        """Whether the template renders a chat with these template variables."""
        return bool(self._text([_ASK], **variables))

    def takes_tools(self, tools: Sequence[Tool]) -> bool:
        return bool(self._text([_ASK], tools))

    @functools.cached_property
    def _syntax(self) -> ToolSyntax | None:
        """The tool call syntax. A fine-tune's template overrides what the plugin states."""
        stated, one = self._conversation.tool_syntax, self._probe_reply(1)
        if stated and known.reads_back(ReplyFormat(calls=stated), one, 1):
            return stated
        by_tokens = _PYTHON_LIST if self._has_tokens(_PYTHON_LIST.start) else None
        return known.infer_syntax(one, self._probe_reply(2)) or stated or by_tokens

    @functools.cached_property
    def _thinking_probe(self) -> tuple[str | None, str]:
        """The field from which the template renders thinking, and a turn in which it did so.

        Many templates show thinking only in the last turn, or only before a call, so both are
        tried.
        """
        for field in _THINKING_FIELDS:
            for said in ({"content": _ANSWER}, {"content": "", "tool_calls": self._calls(1)}):
                turn = self._turn(with_thinking(said, _THOUGHT, field), enable_thinking=True)
                if _THOUGHT in turn and f"'{_THOUGHT}'" not in turn and f'"{_THOUGHT}"' not in turn:
                    return field, turn
        return None, ""

    def _probe_reply(self, count: int) -> str:
        """The reply in which the model would make the probe call `count` times."""
        turn = self._turn({"content": "", "tool_calls": self._calls(count)}, _TOOLS)
        prompt = self._text([_ASK], _TOOLS).rpartition(_QUESTION)[2]
        before, _, after = self._turn({"content": _ANSWER}, _TOOLS).partition(_ANSWER)
        turn = turn[max(len(known.shared_start(turn, head)) for head in (prompt, before)) :]
        head, name, calls = turn.partition(known.NAME)
        if isinstance(self.thinking, Thinking):  # Skip an empty thinking block.
            head = head.rpartition(self.thinking.end.strip())[2]
        for end in (*self._stop_names, *re.findall(TAG, after)):
            # Look for the end of the turn only after the last call's arguments.
            if (at := calls.find(end, calls.rfind(str(known.ARGUMENTS["offset"])))) >= 0:
                calls = calls[:at]
        return head + name + calls

    def _calls(self, count: int) -> list[JsonObject]:
        arguments = json.dumps(known.ARGUMENTS) if self.wants_arguments_as_text else known.ARGUMENTS
        return [_call(id, arguments) for id in known.IDS[:count]]

    def _exchange(self, id: str) -> list[Message]:
        """A chat of a question, the probe call and its result."""
        asked = {"role": "assistant", "content": "", "tool_calls": [self._calls(1)[0] | {"id": id}]}
        return [_ASK, asked, {"role": "tool", "content": _ANSWER, "tool_call_id": id}]

    def _turn(self, said: Message, tools: Sequence[Tool] | None = None, **variables: Json) -> str:
        """The rendered text after the question, in a chat that ends with the message `said`."""
        chat = [_ASK, {"role": "assistant", **said}]
        text = self._text(chat, tools, add_generation_prompt=False, **variables)
        return text.rpartition(_QUESTION)[2]

    def _text(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None = None, **variables: Json
    ) -> str:
        """The rendered chat, or an empty string if the template refuses it."""
        try:
            with template_variables(variables):
                return self._render(messages, tools)
        except (RequestError, PluginError):
            return ""

    def _has_tokens(self, *names: str) -> bool:
        return all(self._vocabulary.token_id(name) is not None for name in names)
