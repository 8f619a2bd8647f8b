"""Keeps what a message says from becoming control tokens.

A template or a plugin makes one text of messages and control tokens, so the two are told apart
beforehand: in the messages, `MARK` is put inside every control token's name. No search finds the
name there any more, and the mark is taken out again when the text around it is encoded.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from modelbay.errors import RequestError
from modelbay.plugin import Message, Tool
from modelbay.text.added import Splitter, StretchEncoder
from modelbay.text.names import Names
from modelbay.text.settings import AddedToken

MARK = str(10**19 + secrets.randbelow(9 * 10**19))
"""Digits, which survive a template's `tojson`, `upper` and `trim`. Random, so no text has it."""
_OWN_ROLES = ("system", "assistant")
_TAG = re.compile(r"[<\[]\S*[^\W\d_]\S*[>\]]")


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def is_tag(name: str) -> bool:
    """Whether a token looks like `<|user|>` or `[INST]`, and not like a piece of a word."""
    return bool(_TAG.fullmatch(name))


class Controls:
    """The tokens that only a chat format may write."""

    def __init__(
        self,
        vocabulary: StretchEncoder,
        turns: Mapping[str, int],
        tools: Mapping[str, int],
        placeholders: Iterable[str],
    ) -> None:
        """The tags of `tools` are allowed in the system's and the assistant's messages, where
        applications describe and repeat calls. From a user they would forge a tool's result."""
        self.by_name = {**turns, **tools}
        self.ids = frozenset(self.by_name.values())
        self.names = Names(self.by_name)
        own = (AddedToken(name, token) for name, token in self.by_name.items())
        self.splitter = Splitter([*own, *vocabulary.added])
        self._in_turns = Names([*turns, *placeholders])
        self._in_tools = Names([*self.by_name, *placeholders])

    def escape(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, most: int
    ) -> tuple[list[Message], Sequence[Tool] | None]:
        """`most` bounds the characters in all."""
        escaper = _Escaper(most)
        try:
            escaped: list[Message] = []
            for message in messages:
                names = self._in_turns if message["role"] in _OWN_ROLES else self._in_tools
                others = {key: value for key, value in message.items() if key != "content"}
                content = escaper.content(message["content"], names)
                escaped.append({**escaper.value(others, self._in_tools), "content": content})
            return escaped, escaper.value(tools, self._in_tools)
        except RecursionError as error:
            raise RequestError("The messages or tools are nested too deeply.") from error


class _Escaper:
    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    def content(self, content: Any, names: Names) -> Any:
        if isinstance(content, str):
            # The next text could complete a name that this one begins, once a template trims it.
            return self._text(content, names, set(names.begun(content.rstrip())))
        return [
            {**part, "text": self.content(part["text"], names)} if "text" in part else part
            for part in content
        ]

    def value(self, value: Any, names: Names) -> Any:
        self._add(1)
        if isinstance(value, Mapping):
            return {self.value(k, names): self.value(each, names) for k, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(each, names) for each in value]
        return value if isinstance(value, int | float | None) else self._text(str(value), names)

    def _text(self, text: str, names: Names, begun: Collection[int] = ()) -> str:
        self._add(len(text))
        starts = set(begun)
        for found in names.find(text, overlapping=True):
            self._add(len(MARK))
            starts.add(found.start())
        cuts = [start + 1 for start in sorted(starts)]
        return MARK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def _add(self, characters: int) -> None:
        self._count += characters
        if self._count > self._most:
            raise too_many_characters(self._most, "messages")


def too_many_characters(most: int, param: str) -> RequestError:
    return RequestError(
        f"The prompt has more than {most:,} characters, which is the limit. Shorten it.",
        param=param,
        code="context_length_exceeded",
    )
