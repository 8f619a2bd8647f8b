"""Keeps the text of a message from being encoded as control tokens.

A template or a plugin joins messages and control tokens into one string, so the two must be told
apart beforehand. In the messages, `MARK` is inserted into every control token's name, so that no
search finds the name there. The mark is removed again when the text around it is encoded.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence

from modelbay.errors import RequestError
from modelbay.json_types import Json
from modelbay.plugin import Message, Tool
from modelbay.text.added import AddedTokenSplitter, StretchEncoder
from modelbay.text.names import NameMatcher
from modelbay.text.settings import AddedToken

MARK = str(10**19 + secrets.randbelow(9 * 10**19))
"""It is made of digits, which survive a template's `tojson`, `upper` and `trim`, and is random, so
that no message contains it."""
_OWN_ROLES = ("system", "assistant")
_TAG = re.compile(r"[<\[]\S*[^\W\d_]\S*[>\]]")


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def is_tag(name: str) -> bool:
    """Whether a token looks like `<|user|>` or `[INST]`, and not like a piece of a word."""
    return bool(_TAG.fullmatch(name))


class ControlTokens:
    """The tokens that only a chat format may write."""

    def __init__(
        self,
        vocabulary: StretchEncoder,
        turns: Mapping[str, int],
        tools: Mapping[str, int],
        placeholders: Iterable[str],
    ) -> None:
        """`turns` and `tools` map names to ids: of the tags for turns, and of those for tools.

        The `tools` tags are allowed in system and assistant messages, where applications describe
        and repeat calls. In a user's message they would forge a tool's result.
        """
        self.by_name = {**turns, **tools}
        self.ids = frozenset(self.by_name.values())
        self.names = NameMatcher(self.by_name)
        own = (AddedToken(name, token) for name, token in self.by_name.items())
        self.splitter = AddedTokenSplitter([*own, *vocabulary.added])
        self._in_turns = NameMatcher([*turns, *placeholders])
        self._in_tools = NameMatcher([*self.by_name, *placeholders])

    def escape(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, most: int
    ) -> tuple[list[Message], Sequence[Tool] | None]:
        """Copies of the messages and tools with `MARK` in each control token's name.

        Raises a `RequestError` if they have more than `most` characters in all.
        """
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
    """Inserts `MARK` into the strings of JSON values, and counts characters against a limit."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    def content(self, content: Json, names: NameMatcher) -> Json:
        if isinstance(content, str):
            # Once a template trims this text, the next one could complete a name begun here.
            return self._text(content, names, set(names.begun(content.rstrip())))
        return [
            {**part, "text": self.content(part["text"], names)} if "text" in part else part
            for part in content
        ]

    def value(self, value: Json, names: NameMatcher) -> Json:
        self._add(1)
        if isinstance(value, Mapping):
            return {self.value(k, names): self.value(each, names) for k, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(each, names) for each in value]
        return value if isinstance(value, int | float | None) else self._text(str(value), names)

    def _text(self, text: str, names: NameMatcher, begun: Collection[int] = ()) -> str:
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
