"""The types that a tool's schema allows for an argument, for syntaxes that do not quote strings."""

import json
from collections.abc import Iterator, Mapping

from modelbay.json_types import Json
from modelbay.text.reply.literals import as_json, escaped
from modelbay.text.reply.scanner import MismatchError

_BY_FIRST_CHARACTER = {'"': "string", "{": "object", "[": "array", "n": "null"}
_BY_FIRST_CHARACTER |= {"t": "boolean", "f": "boolean"}
_SPELLINGS = {"integer": "number", "int": "number", "float": "number", "str": "string"}
_SPELLINGS |= {"bool": "boolean", "dict": "object", "list": "array"}


def target(reference: object, root: Json) -> Json:
    """What a `$ref` points to, if that is inside the schema."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(number): each for number, each in enumerate(root)}
        root = root.get(step) if isinstance(root, Mapping) else None
    return root


def branches(schemas: list[Json], root: Json) -> Iterator[Mapping[str, Json]]:
    """The schemas, and all that they reach by `$ref`, `anyOf`, `oneOf` and `allOf`, once each."""
    waiting, seen = list(schemas), set()
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting.append(target(schema.get("$ref"), root))
            for key in ("anyOf", "oneOf", "allOf"):
                waiting += schema[key] if isinstance(schema.get(key), list) else []


def types_of(schemas: list[Json], root: Json) -> set[str]:
    """The JSON types that the schemas allow (`integer` as `number`); empty if none is stated."""
    types = set()
    for schema in branches(schemas, root):
        stated, listed = schema.get("type"), schema.get("enum")
        names = [
            n.lower() for n in (stated if isinstance(stated, list) else [stated]) if type(n) is str
        ]
        values = (
            [schema["const"]] if "const" in schema else listed if isinstance(listed, list) else []
        )
        types |= {_SPELLINGS.get(name, name) for name in names}
        types |= {_type(json.dumps(value)) for value in values}
        types |= {"null"} if schema.get("nullable") is True else set()
    return types


def argument_types(parameters: Mapping[str, Json], key: str) -> set[str]:
    found = []
    for schema in branches([parameters], parameters):
        named = schema.get("properties")
        known = isinstance(named, Mapping) and key in named
        found.append(schema["properties"][key] if known else schema.get("additionalProperties"))
    return types_of(found, parameters)


def typed(text: str, types: set[str]) -> str:
    """An unquoted value as JSON. It is a string unless it parses as another type that fits."""
    try:
        value = as_json(text)
    except MismatchError:
        return f'"{escaped(text)}"'
    may_be_text = "string" in types or not types
    if may_be_text and (_type(value) == "string" or (types and _type(value) not in types)):
        return f'"{escaped(text)}"'
    return value


def _type(value: str) -> str:
    return _BY_FIRST_CHARACTER.get(value[0], "number")
