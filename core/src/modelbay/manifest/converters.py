"""Converters for the fields of values that a plugin makes."""

from collections.abc import Iterable
from typing import Any


def as_tuple(values: Iterable[Any]) -> tuple[Any, ...]:
    """With `tuple` itself as a converter, mypy rejects every argument that a plugin passes."""
    return tuple(values)
