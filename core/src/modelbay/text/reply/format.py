"""A model's reply format, and how its marks are split into words for matching."""

import functools
import re
from typing import Self

import attrs

from modelbay.plugin import Channels, Thinking, ToolSyntax, Vocabulary

ID = "{id}"
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{TAG}|{re.escape(ID)}|\s+|[<\[]?[^\s<\[{{]+|\S")


def pieces(text: str) -> list[str]:
    """Split a text into tags, runs of whitespace and the rest. Joined, they give the text again."""
    return _PIECE.findall(text)


@functools.lru_cache(1024)
def words(mark: str) -> tuple[str, ...]:
    """The pieces of a mark that a model must write for it to be recognised: all but whitespace."""
    return tuple(piece for piece in pieces(mark) if not piece.isspace())


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """How a model marks up thinking and tool calls in its replies."""

    calls: ToolSyntax = attrs.field(factory=ToolSyntax)
    thinking: Thinking | None = None
    channels: Channels | None = None
    """If set, the parser reads these, and the other fields only help to continue a reply."""

    @classmethod
    def of_channels(cls, marks: Channels) -> Self:
        calls = ToolSyntax(
            form="line",
            start=f"{marks.calls} {marks.recipient}",
            after_name=marks.after_recipient + marks.message,
            end="",
            separator=None,
        )
        thinking = Thinking(start=marks.channel + marks.thinking + marks.message, end=marks.end)
        return cls(calls=calls, thinking=thinking, channels=marks)

    def marks(self, *, calls: bool) -> list[str]:
        """The marks that the parser looks for. Those of tool calls only with `calls`."""
        if self.channels:
            return list(attrs.astuple(self.channels))
        values = attrs.astuple(self.thinking) if self.thinking else ()
        values += attrs.astuple(self.calls) if calls else ()
        return [value for value in values if value]

    def control_tokens(self, vocabulary: Vocabulary, *, calls: bool) -> dict[str, int]:
        """The control tokens in the marks, by name. The detokenizer would otherwise hide them."""
        found: dict[str, int] = {}
        for mark in self.marks(calls=calls):
            found |= control_tokens_in(mark, vocabulary)
        return found


def control_tokens_in(text: str, vocabulary: Vocabulary) -> dict[str, int]:
    special = {token for token in vocabulary.encode(text) if token in vocabulary.special_ids}
    names = {vocabulary.token_bytes(token).decode(errors="replace"): token for token in special}
    # This leaves out the unknown token, which stands for text other than its name.
    return {name: token for name, token in names.items() if name and name in text}
