"""Converts values as models write them (JSON, Python, or with bare keys) to strict JSON."""

import json
import math
import re
from collections.abc import Callable

from modelbay.text.reply.scanner import MismatchError, Reading, Scanner, Write, read_whole

MAX_DEPTH = 64

_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_BARE_VALUE = re.compile(r"[A-Za-z0-9.+-]*")
_BARE_KEY = re.compile(r"[^\n:=,<>\"'(){}\[\]]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,400})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]+")
_DIGITS_AFTER = {"x": 2, "u": 4, "U": 8}


def escaped(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str:
    """Convert one complete value to strict JSON, or raise `MismatchError`."""
    written: list[str] = []
    read_whole(text, lambda scanner: LiteralReader(scanner).value(written.append))
    return "".join(written)


class LiteralReader:
    """Reads values from a `Scanner`, and writes them out as JSON."""

    def __init__(self, scanner: Scanner, quote: str = '"', *, loose_quotes: bool = False) -> None:
        """`quote` delimits strings. If it is not one of Python's quotes, they have no escapes.

        With `loose_quotes`, a quote ends a string only where a value can end. Templates for the
        Python form do not escape inner quotes, so their models may not either.
        """
        self._scanner, self._loose = scanner, loose_quotes
        usual = ['"""', "'''", '"', "'"] if loose_quotes else ['"', "'"]
        self._raw_quote = None if quote in usual else quote
        self._quotes = [quote, *usual] if self._raw_quote else usual

    def value(self, write: Write, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.blank()
        if depth > MAX_DEPTH:
            raise MismatchError
        if quote := (yield from scanner.accept(*self._quotes)):
            yield from self._string(quote, write)
        elif (yield from scanner.accept("{")):
            yield from self.members("}", write, depth)
        elif bracket := (yield from scanner.accept("[", "(")):
            write("[")
            close = "]" if bracket == "[" else ")"
            yield from self.each(close, lambda: self.value(write, depth + 1), write)
            write("]")
        else:
            write(_scalar((yield from scanner.span(_BARE_VALUE))))

    def members(self, close: str, write: Write, depth: int = 0) -> Reading[None]:
        """Read an object's members, or a call's keyword arguments, after the opening bracket."""

        def member() -> Reading[None]:
            write(f"{(yield from self.key())}: ")
            yield from self.value(write, depth + 1)

        write("{")
        yield from self.each(close, member, write)
        write("}")

    def key(self) -> Reading[str]:
        """Read a key and the `:` or `=` after it. Returns the key as JSON."""
        scanner = self._scanner
        written: list[str] = []
        if quote := (yield from scanner.accept(*self._quotes)):
            yield from self._string(quote, written.append)
        elif bare := (yield from scanner.span(_BARE_KEY)).strip():
            written.append(f'"{escaped(bare)}"')
        yield from scanner.blank()
        if not (written and (yield from scanner.accept(":", "="))):
            raise MismatchError
        return "".join(written)

    def each(self, close: str, read: Callable[[], Reading[None]], write: Write) -> Reading[None]:
        """Call `read` for each comma-separated item up to `close`. A trailing comma is allowed."""
        scanner, comma = self._scanner, ""
        while True:
            yield from scanner.blank()
            if (yield from scanner.accept(close)):
                return
            write(comma)
            yield from read()
            yield from scanner.blank()
            if not ((yield from scanner.sees(close)) or (yield from scanner.accept(","))):
                raise MismatchError
            comma = ", "

    def _string(self, quote: str, write: Write) -> Reading[None]:
        scanner = self._scanner
        marks = [quote] if quote == self._raw_quote else [quote, "\\"]
        write('"')
        while mark := (yield from scanner.until(marks, lambda text: write(escaped(text)))):
            scanner.take(len(mark))
            if mark != quote:
                write((yield from self._escape()))
                continue
            blank = (yield from scanner.blank()) if self._loose else ""
            if not self._loose or (yield from scanner.peek()) in ",:)]}":
                write('"')
                return
            write(escaped(quote + blank))
        raise MismatchError

    def _escape(self) -> Reading[str]:
        scanner = self._scanner
        letter = yield from scanner.peek()
        if letter and letter in "\"\\/bfnrt'":
            return scanner.take(1) if letter in "'/" else "\\" + scanner.take(1)
        if count := _DIGITS_AFTER.get(letter):
            digits = (yield from scanner.peek(count + 1))[1:]
            if (
                len(digits) == count
                and _HEXADECIMAL.fullmatch(digits)
                and int(digits, 16) < 0x110000
            ):
                scanner.take(count + 1)
                code = int(digits, 16)  # A surrogate can only be written as an escape.
                return f"\\u{code:04x}" if 0xD800 <= code < 0xE000 else escaped(chr(code))
        return "\\\\"  # As in Python, the backslash of an unknown escape stays.


def _scalar(text: str) -> str:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return text
    raise MismatchError
