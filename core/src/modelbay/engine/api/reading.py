"""How a chat's replies are read and steered, given the model's format and the request."""

import math
import re
from collections.abc import Collection, Iterable

import attrs

from modelbay.engine.api.tools.offer import ToolSet
from modelbay.engine.decoding.steering import Course
from modelbay.plugin import Vocabulary
from modelbay.text.reply.format import TAG, ReplyFormat
from modelbay.text.reply.parser import Place, ReplyParser


def place_after(format: ReplyFormat, prompt: str, continued: str | None) -> Place:
    """Where a prompt leaves the reply. `continued` is the text of the message that it ends in."""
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
class Reading:
    format: ReplyFormat
    offer: ToolSet | None
    place: Place
    controls: Collection[str]
    has_grammar: bool

    def new_parser(self) -> ReplyParser | None:
        offer = self.offer
        if not (offer or self.format.thinking):
            return None
        return ReplyParser(
            self.format,
            offer.schemas if offer else None,
            place=self.place,
            controls=self.controls,
            most_calls=math.inf if offer and offer.parallel else 1,
            lenient=not self.has_grammar,
        )

    def course(self, vocabulary: Vocabulary, budget: float) -> Course | None:
        thinking, channels = self.format.thinking, self.format.channels
        if thinking is None or self.place == "text":
            return None
        if self.place == "thought" and self.has_grammar:
            return None
        lead = later = ""
        if channels:  # With tools, the channel is still the model's choice.
            lead = channels.channel + ("" if self.offer else channels.answer + channels.message)
            later = channels.start + lead
        return Course(
            vocabulary=vocabulary,
            opening=thinking.start.strip(),
            closing=thinking.end,
            lead=lead,
            lead_after_thinking=later,
            budget=budget,
        )


def with_marks(stops: Iterable[str]) -> set[str]:
    """The stop strings that hold a tag. Whoever gives one means the markup, and not the answer."""
    return {stop for stop in stops if re.search(TAG, stop)}
