"""Sets up the parser and the thinking rules for a chat's replies."""

import math
import re
from collections.abc import Collection, Iterable

import attrs

from modelbay.engine.api.tools.tool_set import ToolSet
from modelbay.engine.decoding.thinking import ThinkingRules
from modelbay.plugin import Vocabulary
from modelbay.text.reply.format import TAG, ReplyFormat
from modelbay.text.reply.parser import Place, ReplyParser


def place_after(format: ReplyFormat, prompt: str, continued: str | None) -> Place:
    """The parser's state at the end of a prompt. `continued` is the text of the last message, if
    the reply continues it."""
    if format.thinking is None:
        return "text" if continued else "start"
    start, end = format.thinking.start.strip(), format.thinking.end.strip()
    if continued:
        return (
            "thinking" if continued.lstrip().startswith(start) and end not in continued else "text"
        )
    if format.channels and prompt.endswith(format.channels.message):
        return "thinking" if prompt.endswith(start) else "text"
    prompt = prompt.rstrip()
    return "thinking" if prompt.endswith(start) else "thought" if prompt.endswith(end) else "start"


@attrs.frozen(kw_only=True)
class ReplySettings:
    format: ReplyFormat
    tool_set: ToolSet | None
    place: Place
    """The parser's state when the reply begins."""
    controls: Collection[str]
    """The control tokens in the format's markers."""
    has_grammar: bool

    def new_parser(self) -> ReplyParser | None:
        """A parser for one reply, or `None` if a reply can hold only text."""
        tool_set = self.tool_set
        if not (tool_set or self.format.thinking):
            return None
        return ReplyParser(
            self.format,
            tool_set.schemas if tool_set else None,
            place=self.place,
            controls=self.controls,
            most_calls=math.inf if tool_set and tool_set.parallel else 1,
            lenient=not self.has_grammar,
        )

    def thinking_rules(self, vocabulary: Vocabulary, budget: float) -> ThinkingRules | None:
        """The rules for the reply's thinking, or `None` if there is none to control."""
        thinking, channels = self.format.thinking, self.format.channels
        if thinking is None or self.place == "text":
            return None
        if self.place == "thought" and self.has_grammar:
            return None
        lead = later = ""
        if channels:  # With tools, the channel is still the model's choice.
            lead = channels.channel + ("" if self.tool_set else channels.answer + channels.message)
            later = channels.start + lead
        return ThinkingRules(
            vocabulary=vocabulary,
            opening=thinking.start.strip(),
            closing=thinking.end,
            lead=lead,
            lead_after_thinking=later,
            budget=budget,
        )


def with_marks(stops: Iterable[str]) -> set[str]:
    """The stop strings that contain a tag. They are meant for the markup, so they also apply
    outside the answer's text."""
    return {stop for stop in stops if re.search(TAG, stop)}
