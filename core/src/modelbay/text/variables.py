"""Carries a request's chat template variables, such as `enable_thinking`, to the template.

They are kept in a context variable, so they pass through any plugin's `render`.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import attrs

from modelbay.json_types import Json, JsonObject


@attrs.define
class TemplateVariables:
    values: Mapping[str, Json]
    were_read: bool = False
    """Whether a template asked for them. A format in a plugin's own code never does."""


_current: contextvars.ContextVar[TemplateVariables | None] = contextvars.ContextVar(
    "vars", default=None
)


@contextlib.contextmanager
def template_variables(values: Mapping[str, Json]) -> Iterator[TemplateVariables]:
    previous = _current.set(variables := TemplateVariables(values))
    try:
        yield variables
    finally:
        _current.reset(previous)


def read_variables() -> JsonObject:
    variables = _current.get() or TemplateVariables({})
    variables.were_read = True
    return {"add_generation_prompt": True, **variables.values}
