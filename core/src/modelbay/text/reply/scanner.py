"""Primitives for parsing text that is still arriving.

A reader is a generator that yields when it needs more text. It is written as if the whole text were
there, so its result cannot depend on how the text was cut. It never backtracks, and looks ahead
only by the length of a mark, so its time is linear.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from modelbay.text.reply.format import ID, words

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
"""A running reader: it yields to wait for more text, and returns its result."""
Write = Callable[[str], object]

_BLANK = re.compile(r"\s*")
_ID = re.compile(r"[A-Za-z0-9_-]*")


class MismatchError(Exception):
    """The text is not what the reader expects."""


class Scanner:
    """A cursor over the text so far. The methods that return a `Reading` may wait for more."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False
        self.record: list[str] | None = None
        """While this is a list, all consumed text is appended to it."""

    def add(self, text: str, final: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, final

    def take(self, count: int) -> str:
        taken = self._text[self._at : self._at + count]
        self._at += len(taken)
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters; fewer only at the end."""
        while len(self._text) - self._at < count and not self.ended:
            yield
        return self._text[self._at : self._at + count]

    def sees(self, *marks: str) -> Reading[str | None]:
        """The first of `marks` that the text continues with, or `None`. It consumes nothing."""
        for mark in marks:
            while not self._text.startswith(mark, self._at):
                if self.ended or not mark.startswith(self._text[self._at : self._at + len(mark)]):
                    break
                yield
            else:
                return mark
        return None

    def accept(self, *marks: str) -> Reading[str | None]:
        """Like `sees`, but it consumes the mark."""
        mark = yield from self.sees(*marks)
        self.take(len(mark or ""))
        return mark

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consume a run of characters. The pattern must be a character class followed by `*`."""
        taken = []
        while True:
            found = characters.match(self._text, self._at)
            taken.append(self.take(len(found[0]) if found else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(taken)
            yield

    def blank(self) -> Reading[str]:
        return self.span(_BLANK)

    def until(self, marks: Sequence[str], write: Write) -> Reading[str | None]:
        """Pass the text before the next of `marks` to `write`.

        Returns that mark without consuming it, or `None` at the end of the text.
        """
        first = _first_characters(tuple(marks))
        while True:
            found = first.search(self._text, self._at)
            if count := (found.start() if found else len(self._text)) - self._at:
                write(self.take(count))
            if found:
                if mark := (yield from self.sees(*marks)):
                    return mark
                write(self.take(1))
            elif self.ended:
                return None
            else:
                yield

    def accept_words(self, mark: str) -> Reading[bool]:
        """Consume as much of a mark as is there, with any whitespace. True if that is all of it."""
        for word in words(mark):
            yield from self.blank()
            if word == ID:
                yield from self.span(_ID)
            elif not (yield from self.accept(word)):
                return False
        return True

    def expect(self, mark: str) -> Reading[None]:
        if not (yield from self.accept_words(mark)):
            raise MismatchError


def read_whole(text: str, reader: Callable[[Scanner], Reading[None]]) -> None:
    """Run a reader over a complete text. Raises `MismatchError` if any text is left over."""
    scanner = Scanner()
    scanner.add(text.strip(), final=True)
    next(reader(scanner), None)
    if scanner.take(1):
        raise MismatchError


@functools.lru_cache(256)
def _first_characters(marks: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(mark[0]) for mark in marks) or "(?!)")
