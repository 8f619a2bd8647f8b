"""The schemas inside a schema."""

from collections.abc import Callable, Iterator
from typing import Any

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_DIRECT = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf",
    "not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip


def mapped(schema: dict[str, Any], change: Callable[[Any, str, str], Any]) -> dict[str, Any]:
    """A copy with `change(child, keyword, name)` for each schema directly inside it."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: change(each, key, name) for name, each in value.items()}
        elif key in _DIRECT and isinstance(value, list):
            copy[key] = [change(each, key, str(index)) for index, each in enumerate(value)]
        elif key in _DIRECT:
            copy[key] = change(value, key, "")
    return copy


def walk(root: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every schema, with a path such as `properties.tags.items`."""
    waiting = [(path, root)]
    while waiting:
        path, schema = waiting.pop()
        if isinstance(schema, dict):
            yield path, schema
            waiting += reversed(_children(schema, path))


def _children(schema: dict[str, Any], path: str) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = []
    mapped(schema, lambda child, *steps: found.append((_joined(path, *steps), child)))
    return found


def _joined(*steps: str) -> str:
    return ".".join(filter(None, steps))[-300:]
