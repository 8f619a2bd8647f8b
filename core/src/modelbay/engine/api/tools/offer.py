"""The tools of a request, and what it allows the model to do with them."""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

import attrs

from modelbay.engine.decoding.structure import MAX_GRAMMAR_CHARACTERS, read_schema
from modelbay.fields import Fields
from modelbay.plugin import Tool

MAX_TOOLS = 256


@attrs.frozen(kw_only=True)
class Offer:
    tools: list[Tool]
    schemas: Mapping[str, Mapping[str, Any]]
    """For each tool that may be called, the schema of its arguments."""
    required: bool
    parallel: bool
    strict: bool

    @classmethod
    def read(cls, fields: Fields) -> Self | None:
        """`None` if no call is allowed."""
        tools, choice = fields.get("tools", []), fields.get("tool_choice", "auto")
        parallel = fields.flag("parallel_tool_calls", True)
        if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
            raise fields.error("tools", f"must be a list of up to {MAX_TOOLS} tools")
        try:
            tools = json.loads(text := json.dumps(tools, allow_nan=False))
        except (ValueError, TypeError, RecursionError) as error:
            raise fields.error("tools", f"must be plain JSON: {error}") from error
        if len(text) > MAX_GRAMMAR_CHARACTERS:
            raise fields.error("tools", f"may have up to {MAX_GRAMMAR_CHARACTERS} characters")
        schemas, strict = {}, False
        for number, given in enumerate(tools):
            tool = Fields({f"tools[{number}]": given}).section(f"tools[{number}]")
            tool.choice("type", ("function",), "function")
            function = tool.section("function")
            name = function.text("name", "")
            if not re.fullmatch(r"[\w.:-]{1,128}", name) or name in schemas:
                raise function.error("name", "must be a unique name of letters, digits and _ . : -")
            nothing = {"properties": {}, "additionalProperties": False}
            schemas[name] = {"type": "object", **read_schema(function, "parameters", nothing)}
            strict |= function.flag("strict")
        match choice:
            case "none":
                return None
            case "auto" if not tools:
                return None
            case {"function": {"name": str(name)}} if name in schemas:
                schemas, parallel = {name: schemas[name]}, False
            case "auto" | "required" if tools:
                pass
            case _:
                raise fields.error("tool_choice", "must be auto, none, required, or one of `tools`")
        required = choice != "auto"
        return cls(
            tools=tools, schemas=schemas, required=required, parallel=parallel, strict=strict
        )
