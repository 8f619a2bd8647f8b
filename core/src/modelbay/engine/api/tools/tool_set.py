"""Reads a request's `tools` and `tool_choice`, or the older `functions` and `function_call`."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Self

import attrs

from modelbay.engine.decoding.structure import MAX_GRAMMAR_CHARACTERS, read_schema
from modelbay.fields import Fields
from modelbay.json_types import Json, JsonObject
from modelbay.plugin import Tool

MAX_TOOLS = 256
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_MORE_KEYS = {"$ref", "allOf", "anyOf", "oneOf"}


@attrs.frozen(kw_only=True)
class ToolSet:
    tools: list[Tool]
    schemas: Mapping[str, Mapping[str, Json]]
    """For each tool that may be called, the schema of its arguments."""
    required: bool
    parallel: bool
    strict: Collection[str]
    """The names of the tools that are marked `strict`."""
    as_functions: bool = False
    """Whether the request, and so its reply, has OpenAI's older `functions` form."""

    @property
    def guarantees_calls(self) -> bool:
        """Whether a grammar must ensure that calls are valid, and only to the allowed tools."""
        return self.required or bool(self.strict) or len(self.schemas) < len(self.tools)

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        """The request's tools, or `None` if it allows no call."""
        older = "tools" not in fields and ("functions" in fields or "function_call" in fields)
        listed, chosen = ("functions", "function_call") if older else ("tools", "tool_choice")
        tools, schemas, strict = _read_tools(fields, listed)
        choice = fields.get(chosen, "auto")
        parallel = fields.flag("parallel_tool_calls", True) and not older
        match choice:
            case {"type": "allowed_tools"}:
                allowed = fields.section(chosen)
                allowed = (
                    allowed.section("allowed_tools") if "allowed_tools" in allowed else allowed
                )
                choice = allowed.choice("mode", ("auto", "required"), "auto")
                given = allowed.get("tools")
                names = [_name_in(each) for each in given] if isinstance(given, list) else [""]
                if not set(names) <= schemas.keys():
                    raise allowed.error("tools", "must be a list of functions from `tools`")
                schemas = {name: schemas[name] for name in names}
            case Mapping() if (name := _name_in(choice)) in schemas:
                choice, schemas, parallel = "required", {name: schemas[name]}, False
        if choice == "none" or (choice == "auto" and not schemas):
            return None
        if choice not in ("auto", "required") or not schemas:
            raise fields.error(chosen, f"must be auto, none, required, or one of `{listed}`")
        return cls(
            tools=tools,
            schemas=schemas,
            required=choice == "required",
            parallel=parallel,
            strict=strict,
            as_functions=older,
        )


def _name_in(choice: Json) -> str:
    match choice:
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return name
    return ""


def _read_tools(fields: Fields, key: str) -> tuple[list[Tool], dict[str, JsonObject], set[str]]:
    """The tools, their schemas by name, and the names of the strict ones."""
    tools = fields.get(key, [])
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise fields.error(key, f"must be a list of up to {MAX_TOOLS} tools")
    try:
        tools = json.loads(text := json.dumps(tools, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise fields.error(key, f"must be plain JSON: {error}") from error
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise fields.error(key, f"may have up to {MAX_GRAMMAR_CHARACTERS} characters")
    schemas, strict = {}, set()
    for number, given in enumerate(tools):
        function = Fields({f"{key}[{number}]": given}).section(f"{key}[{number}]")
        if key == "tools":
            function.choice("type", ("function",), "function")
            function = function.section("function")
        else:
            tools[number] = {"type": "function", "function": given}
        name = function.text("name", "")
        if not re.fullmatch(r"[\w.:-]{1,128}", name) or name in schemas:
            raise function.error("name", "must be a unique name of letters, digits and _ . : -")
        schema = read_schema(function, "parameters", {})
        if not schema or (schema.get("properties") == {} and not schema.keys() & _MORE_KEYS):
            schema = {**_NO_ARGUMENTS, **schema}
        schemas[name] = {**schema, "type": "object"}
        strict |= {name} if function.flag("strict") else set()
    return tools, schemas, strict
