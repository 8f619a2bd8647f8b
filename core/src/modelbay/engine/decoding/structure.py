"""The fields that give a reply a fixed form: `response_format`, `regex` and `grammar`."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs

from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.schemas.holding import Held, held
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.reply.events import Event, merged

MAX_GRAMMAR_CHARACTERS = 256_000


@attrs.frozen(kw_only=True)
class Checks:
    """The schemas that a finished reply is checked against, since its grammar cannot hold them."""

    text: Mapping[str, Any] | None = None
    calls: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)

    def __bool__(self) -> bool:
        return self.text is not None or bool(self.calls)

    def pending(self, events: Iterable[Event]) -> list[tuple[str, str, str]]:
        """For each check, what it is of, the schema and the value, as JSON."""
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
    kind: str
    """As `llguidance.grammar_from` names it."""
    text: str
    param: str
    schemas: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict)
    """Those in the grammar, by the names that a refusal calls them."""
    checks: Checks = attrs.field(factory=Checks)

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        given = (name for name in ("regex", "grammar") if name in fields)
        found = [cls(name, _within_limit(fields.text(name), name), name) for name in given]
        if (schema := _read_schema(fields.section(param := "response_format"))) is not None:
            _within_limit(json.dumps(schema), param)
            kept = hold(schema, param)
            checks = Checks(text=schema if kept.needs_check else None)
            text = f"start: {json_rule(kept.schema)}"
            found.append(cls("lark", text, param, {param: kept.schema}, checks))
        if len(found) > 1:
            raise RequestError(
                f"Give {found[0].param} or {found[1].param}, not both.", param=found[1].param
            )
        return found[0] if found else None


def hold(schema: Mapping[str, Any], param: str) -> Held:
    try:
        return held(schema)
    except RecursionError as error:
        raise RequestError(f"{param} is nested too deeply.", param=param) from error


def _within_limit(text: str, param: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"{param} has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}.",
            param=param,
        )
    return text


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
