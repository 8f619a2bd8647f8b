"""Validation of named values from a user, with errors that name the field."""

import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping
from typing import TypeVar

from modelbay.errors import RequestError
from modelbay.json_types import Json, JsonObject

_Default = TypeVar("_Default")


class Fields:
    """A request's fields or an engine's options. `None` means absent.

    `finish` refuses whatever was not read, so that no field is ever silently ignored.
    """

    def __init__(self, values: Mapping[str, Json], prefix: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._prefix = prefix
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def place(self) -> str:
        """The path of this section within the request, such as `messages[0]`."""
        return self._prefix.removesuffix(".")

    def get(self, name: str, default: Json = None) -> Json:
        self._read.add(name)
        return self._values.get(name, default)

    def integer(
        self, name: str, default: _Default, low: int, high: float = math.inf
    ) -> int | _Default:
        value = self._in_range(name, numbers.Integral, "a whole number", low, high)
        return default if value is None else int(value)

    def number(
        self, name: str, default: _Default, low: float, high: float = math.inf
    ) -> float | _Default:
        value = self._in_range(name, numbers.Real, "a number", low, high)
        return default if value is None else float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            raise self.error(name, "must be true or false")
        return value

    def text(self, name: str, default: str | None = None) -> Json:
        if name in self and not isinstance(self.get(name), str):
            raise self.error(name, "must be a string")
        return self.get(name, default)

    def path(self, name: str) -> str | None:
        value = self.get(name)
        return os.fspath(value) if isinstance(value, os.PathLike) else self.text(name)

    def choice(self, name: str, choices: Collection[str], default: str) -> str:
        if (value := self.text(name, default)) not in choices:
            raise self.error(name, f"must be one of {', '.join(choices)}")
        return str(value)

    def section(self, name: str) -> "Fields":
        """A nested object, which is empty if the field is absent."""
        if not isinstance(value := self.get(name, {}), Mapping):
            raise self.error(name, "must be an object")
        return Fields(value, f"{self._prefix}{name}.")

    def sections(self, name: str) -> list["Fields"]:
        """A list of objects."""
        values = self.get(name, [])
        if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
            raise self.error(name, "must be a list of objects")
        return [Fields(value, f"{self._prefix}{name}[{i}].") for i, value in enumerate(values)]

    def only(self, name: str, *harmless: object) -> None:
        """Accept an unsupported field only if it has one of the `harmless` values."""
        if name in self and self.get(name) not in harmless:
            raise self.error(name, "is not supported; leave it out")

    def ignore(self, *names: str) -> None:
        """Accept fields that cannot change the answer."""
        self._read.update(names)

    def was_read(self, name: str) -> bool:
        """Whether the field was asked for, which shows that modelbay knows its name."""
        return name in self._read

    def unread(self) -> JsonObject:
        return {name: value for name, value in self._values.items() if name not in self._read}

    def finish(self) -> None:
        """Refuse any field that was not read, and suggest a similar name."""
        for name in sorted(f"{name!s:.100}" for name in self._values.keys() - self._read):
            close = difflib.get_close_matches(name, self._read, 1, 0.75)
            advice = f"Did you mean {close[0]}?" if close else "Leave it out."
            raise RequestError(f"{self._prefix}{name} is not supported. {advice}", param=name)

    def error(self, name: str, reason: str) -> RequestError:
        got = f" (got {self._values[name]!r:.60})" if name in self else ""
        return RequestError(f"{self._prefix}{name} {reason}{got}.", param=self._prefix + name)

    def _in_range(self, name: str, kind: type, noun: str, low: float, high: float) -> Json:
        value = self.get(name)
        fits = isinstance(value, kind) and not isinstance(value, bool)
        if value is not None and not (fits and low <= value <= min(high, 1e30)):
            bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
            raise self.error(name, f"must be {noun} {bounds}")
        return value
