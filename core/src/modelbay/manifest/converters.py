"""Converters for the fields of values that a plugin makes."""

from collections.abc import Iterable
from typing import Any


def as_tuple(values: Iterable[Any]) -> tuple[Any, ...]:
    """A converter to a tuple. With `tuple` itself, mypy rejects every argument that is passed."""
    return tuple(values)
