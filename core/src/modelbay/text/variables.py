"""A request's variables for the chat template. They reach it through any plugin's `render`."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

import attrs


@attrs.define
class Variables:
    values: Mapping[str, Any]
    were_read: bool = False
    """A format that is a plugin's own code reads none."""


_current: contextvars.ContextVar[Variables | None] = contextvars.ContextVar("vars", default=None)


@contextlib.contextmanager
def template_variables(values: Mapping[str, Any]) -> Iterator[Variables]:
    previous = _current.set(variables := Variables(values))
    try:
        yield variables
    finally:
        _current.reset(previous)


def read_variables() -> dict[str, Any]:
    variables = _current.get() or Variables({})
    variables.were_read = True
    return {"add_generation_prompt": True, **variables.values}
