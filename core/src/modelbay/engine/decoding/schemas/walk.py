"""Visits the subschemas of a JSON schema."""

from collections.abc import Callable, Iterator

from modelbay.json_types import Json, JsonObject

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
_DIRECT = (
    "items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf",
    "not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip


def mapped(schema: JsonObject, change: Callable[[Json, str, str], Json]) -> JsonObject:
    """A copy in which each direct subschema is replaced by `change(child, keyword, name)`."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            copy[key] = {name: change(each, key, name) for name, each in value.items()}
        elif key in _DIRECT and isinstance(value, list):
            copy[key] = [change(each, key, str(index)) for index, each in enumerate(value)]
        elif key in _DIRECT:
            copy[key] = change(value, key, "")
    return copy


def walk(root: Json, path: str = "") -> Iterator[tuple[str, JsonObject]]:
    """The root and every subschema, each with a path such as `properties.tags.items`."""
    waiting = [(path, root)]
    while waiting:
        path, schema = waiting.pop()
        if isinstance(schema, dict):
            yield path, schema
            waiting += reversed(_children(schema, path))


def _children(schema: JsonObject, path: str) -> list[tuple[str, Json]]:
    found: list[tuple[str, Json]] = []
    mapped(schema, lambda child, *steps: found.append((_joined(path, *steps), child)))
    return found


def _joined(*steps: str) -> str:
    return ".".join(filter(None, steps))[-300:]
