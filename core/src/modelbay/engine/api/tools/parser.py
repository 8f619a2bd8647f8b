"""Splits a reply's text, as it arrives, into content and calls."""

import json
import math
from collections.abc import Collection
from typing import Any

from modelbay.plugin import ToolSyntax
from modelbay.text.stream import unfinished_match

Found = tuple[str, str]
"""A tool's name, and its arguments as JSON."""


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

    def feed(self, text: str, final: bool = False) -> tuple[str, list[Found]]:
        self._held += text
        content, calls = "", []
        while self._held:
            if self._after_call and not self._skip_ending(final):
                break
            if not self._expecting:
                content += self._take_content(final)
                if not self._expecting:
                    break
            body = self._held.lstrip().removeprefix(self._start)
            parsed = self._parse(body.lstrip())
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

    def _parse(self, text: str) -> tuple[list[Found], str] | None:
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
