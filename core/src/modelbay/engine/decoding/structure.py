"""The fields that give a reply a fixed form: `response_format`, `regex` and `grammar`."""

import json
from collections.abc import Mapping
from typing import Any, Self

import attrs

from modelbay.engine.decoding.grammar import json_rule
from modelbay.errors import RequestError
from modelbay.fields import Fields

MAX_GRAMMAR_CHARACTERS = 256_000


@attrs.frozen
class Structure:
    kind: str
    """As `llguidance.grammar_from` names it."""
    text: str = attrs.field()
    param: str
    schema: Mapping[str, Any] | None = None

    @text.validator
    def _check_size(self, _: object, text: str) -> None:
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(
                f"{self.param} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}.",
                param=self.param,
            )

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        found = [
            cls(name, fields.text(name), name) for name in ("regex", "grammar") if name in fields
        ]
        if (schema := _read_schema(fields.section("response_format"))) is not None:
            found.append(cls("lark", f"start: {json_rule(schema)}", "response_format", schema))
        if len(found) > 1:
            raise RequestError(
                f"Give {found[0].param} or {found[1].param}, not both.", param=found[1].param
            )
        return found[0] if found else None


def read_schema(fields: Fields, name: str, default: Mapping[str, Any]) -> Mapping[str, Any]:
    """A JSON schema, given as an object or, as MLC takes it, as a string."""
    given = fields.get(name, default)
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise fields.error(name, f"is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise fields.error(name, "must be a JSON schema, which is an object")
    return schema


def _read_schema(fields: Fields) -> Mapping[str, Any] | None:
    kind, schema = fields.choice("type", ("text", "json_object", "json_schema"), "text"), None
    if kind == "json_object":
        schema = read_schema(fields, "schema", {"type": "object"})
    elif kind == "json_schema":
        inner = fields.section("json_schema")
        if "schema" not in inner:
            raise inner.error("schema", "is required")
        schema = read_schema(inner, "schema", {})
        inner.ignore("name", "description", "strict")
        inner.finish()
    fields.finish()
    return schema
