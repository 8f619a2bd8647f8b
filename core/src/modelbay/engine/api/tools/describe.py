"""Passes tools to a chat template, or lists them in the system prompt if it takes none."""

import json
from collections.abc import Sequence

from modelbay.engine.decoding.schemas.walk import mapped
from modelbay.json_types import Json
from modelbay.plugin import Message, Tool, ToolSyntax
from modelbay.text.folding import join
from modelbay.text.reply.inference import TemplateTraits
from modelbay.text.reply.writing import write_calls


def fit_tools(
    habits: TemplateTraits, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> tuple[Sequence[Message], Sequence[Tool] | None]:
    """The messages and the tools to render the template with."""
    if not tools:
        return messages, None
    if habits.lists_tools:
        if habits.takes_tools(tools):
            return messages, tools
        if habits.takes_tools(completed := [_completed(tool) for tool in tools]):
            return messages, completed
    guide = {"role": "system", "content": _guide(tools, habits.format(calls=True).calls)}
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": join([messages[0], guide])}, *messages[1:]], None
    return [guide, *messages], None


def _completed(tool: Tool) -> Tool:
    """Add the keys that are optional in a schema, but that some templates rely on."""

    def filled(schema: Json, keyword: str, _: str) -> Json:
        if keyword != "properties":
            return mapped(schema, filled) if isinstance(schema, dict) else schema
        return {"type": "any", "description": ""} | mapped(
            schema if isinstance(schema, dict) else {}, filled
        )

    function = {key: value for key, value in tool["function"].items() if value is not None}
    parameters = {"type": "object", "properties": {}, "required": []}
    if isinstance(function.get("parameters"), dict):
        parameters |= mapped(function["parameters"], filled)
    function = {"name": "", "description": ""} | function | {"parameters": parameters}
    return {"type": "function", "function": function}


def _guide(tools: Sequence[Tool], syntax: ToolSyntax) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(syntax, [("function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}"
    )
