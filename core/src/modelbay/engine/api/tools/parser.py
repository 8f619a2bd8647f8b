"""Splits a reply's text, as it arrives, into content and calls."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from modelbay.plugin import ToolSyntax
from modelbay.text.stream import unfinished_match

Found = tuple[str, str]
"""A tool's name, and its arguments as JSON."""

_SLICE = 4096
_STRUCTURE = re.compile(r'[][{}"\\]')


class _JsonEnd:
    """Follows a JSON object or list, piece by piece, to its closing bracket."""

    def __init__(self) -> None:
        self._depth, self._in_string = 0, False
        self._escaped = -1
        """Where in the next piece the character is that a backslash has escaped."""

    def reached_in(self, piece: str) -> bool:
        for found in _STRUCTURE.finditer(piece):
            if found.start() == self._escaped:
                continue
            if found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] == "\\":
                self._escaped = found.end()
            elif not self._in_string:
                self._depth += 1 if found[0] in "[{" else -1
                if self._depth == 0:
                    return True
        self._escaped -= len(piece)
        return False


class CallParser:
    """A call is given out when it is whole. What turns out to be no call stays content.

    The result does not depend on how the text is cut into pieces.
    """

    def __init__(self, syntax: ToolSyntax, names: Collection[str]) -> None:
        self._syntax, self._names = syntax, names
        self._start, self._end = syntax.start.strip(), syntax.end.strip()
        self._held = ""
        self._expecting = not self._start  # Without a marker, only a reply's start can be a call.
        self._after_call = False
        self._unread: list[str] = []
        self._open: _JsonEnd | None = None

    def feed(self, text: str, final: bool = False) -> tuple[str, list[Found]]:
        contents, calls = [], []
        for start in range(0, max(len(text), 1), _SLICE):
            self._unread.append(piece := text[start : start + _SLICE])
            # What is held is read again only when it can end, so that the time stays linear.
            last = final and start + _SLICE >= len(text)
            if last or self._may_end(piece):
                content, found = self._read(last)
                contents.append(content)
                calls += found
        return "".join(contents), calls

    def _may_end(self, piece: str) -> bool:
        if self._open:
            return self._open.reached_in(piece)
        blank = not (piece.strip("; \t\r\n") if self._after_call else piece.strip())
        return not (self._held and blank)

    def _read(self, final: bool) -> tuple[str, list[Found]]:
        self._held, self._unread, self._open = self._held + "".join(self._unread), [], None
        content, calls = "", []
        while self._held:
            if self._after_call and not self._skip_ending(final):
                break
            if not self._expecting:
                content += self._take_content(final)
                if not self._expecting:
                    break
            body = self._held.lstrip().removeprefix(self._start)
            parsed = self._parse(body.lstrip(), final)
            if parsed is None and not final:
                break
            if parsed and parsed[0]:
                calls += parsed[0]
                self._held, self._after_call = parsed[1], True
            else:
                cut = len(self._held) - len(body) if self._start else 0
                content, self._held = content + self._held[:cut], self._held[cut:]
            self._expecting = self._after_call and not self._start
        return content, calls

    def _take_content(self, final: bool) -> str:
        """The text before the next marker, less the whitespace that leads up to it."""
        held = self._held
        if not self._start:
            cut = len(held)
        elif (at := held.find(self._start)) >= 0:
            cut, self._expecting = len(held[:at].rstrip()), True
        else:
            certain = held[: len(held) - unfinished_match(held, [self._start])]
            cut = len(held if final else certain.rstrip())
        self._held = held[cut:]
        return held[:cut]

    def _skip_ending(self, final: bool) -> bool:
        """Drop what closes a call; false while that is still arriving."""
        rest = self._held.lstrip()
        after = rest.removeprefix(self._end).lstrip("; \t\r\n")
        if self._end.startswith(rest) or not after:
            self._held = "" if final else self._held
            return False
        self._held, self._after_call = after, False
        return True

    def _parse(self, text: str, final: bool) -> tuple[list[Found], str] | None:
        """The calls at the start of `text`, or none, and the rest; `None` if it is too early."""
        name = None
        if self._syntax.form == "line":
            name, newline, text = text.partition("\n")
            if not newline and any(each.startswith(name) for each in self._names):
                return None
            if name not in self._names:
                return [], ""
            text = text.lstrip()
        if text[:1] not in "{[":
            return [], ""
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            end_of_value = _JsonEnd()
            if final or end_of_value.reached_in(text):
                return [], ""
            self._open = end_of_value if text else None
            return None
        if name is not None:
            value = {"name": name, "arguments": value}
        calls = [self._call(each) for each in (value if isinstance(value, list) else [value])]
        return [] if None in calls else [call for call in calls if call], text[end:]

    def _call(self, value: Any) -> Found | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        keys = (self._syntax.arguments_key, "arguments", "parameters")
        arguments: Any = next((value[key] for key in keys if key in value), {})
        if name not in self._names or not isinstance(arguments, dict):
            return None
        text = json.dumps(arguments, ensure_ascii=False)
        return name, text.encode(errors="backslashreplace").decode()  # Half a pair stays escaped.


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} could not be written as JSON")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
