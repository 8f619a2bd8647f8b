"""Structured output: reads the fields `response_format`, `regex` and `grammar`."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Self

import attrs

from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.schemas.rewriting import RewrittenSchema, rewrite_schema
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.json_types import Json
from modelbay.text.reply.events import Event, merged

MAX_GRAMMAR_CHARACTERS = 256_000


@attrs.frozen(kw_only=True)
class SchemaChecks:
    """The schemas to validate a finished reply against, since its grammar cannot enforce them."""

    text: Mapping[str, Json] | None = None
    """The schema of the answer's text."""
    calls: Mapping[str, Mapping[str, Json]] = attrs.field(factory=dict)
    """The schema of the arguments, by the tool's name."""

    def __bool__(self) -> bool:
        return self.text is not None or bool(self.calls)

    def pending(self, events: Iterable[Event]) -> list[tuple[str, str, str]]:
        """A reply's checks, each as a name for messages, the schema's JSON and the value's."""
        whole = merged(events)
        calls = [(a.text, b.text) for a, b in itertools.pairwise(whole) if a.kind == "call"]
        if self.text is not None and not calls:
            text = "".join(event.text for event in whole if event.kind == "text")
            return [("response_format", json.dumps(self.text), text)]
        return [
            (f"the schema of the tool {name}", json.dumps(self.calls[name]), arguments)
            for name, arguments in calls
            if name in self.calls
        ]


@attrs.frozen
class Structure:
    """The source of a request's grammar, before it is compiled."""

    kind: str
    """The grammar's syntax, as `llguidance.grammar_from` names it."""
    text: str
    param: str
    """The request's field that it came from."""
    schemas: Mapping[str, Mapping[str, Json]] = attrs.field(factory=dict)
    """The JSON schemas in the grammar, by the names that error messages use for them."""
    checks: SchemaChecks = attrs.field(factory=SchemaChecks)

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        given = (name for name in ("regex", "grammar") if name in fields)
        found = [cls(name, _within_limit(fields.text(name), name), name) for name in given]
        if (schema := _read_schema(fields.section(param := "response_format"))) is not None:
            _within_limit(json.dumps(schema), param)
            rewritten = schema_for_grammar(schema, param)
            checks = SchemaChecks(text=schema if rewritten.needs_check else None)
            text = f"start: {json_rule(rewritten.schema)}"
            found.append(cls("lark", text, param, {param: rewritten.schema}, checks))
        if len(found) > 1:
            raise RequestError(
                f"Give {found[0].param} or {found[1].param}, not both.", param=found[1].param
            )
        return found[0] if found else None


def schema_for_grammar(schema: Mapping[str, Json], param: str) -> RewrittenSchema:
    """`rewrite_schema`, with an error that names the field if the schema is too deep."""
    try:
        return rewrite_schema(schema)
    except RecursionError as error:
        raise RequestError(f"{param} is nested too deeply.", param=param) from error


def _within_limit(text: str, param: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"{param} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}.",
            param=param,
        )
    return text


def read_schema(fields: Fields, name: str, default: Mapping[str, Json]) -> Mapping[str, Json]:
    """A JSON schema, given as an object or, as MLC takes it, as a string."""
    given = fields.get(name, default)
    try:
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise fields.error(name, f"is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise fields.error(name, "must be a JSON schema, which is an object")
    return schema


def _read_schema(fields: Fields) -> Mapping[str, Json] | None:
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
