"""Rewrites a request to OpenAI's Responses API as a chat request."""

import json
from typing import NamedTuple

from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.server.apis.history import Part, picture_part, text_part
from modelbay.server.apis.responder import IncomingRequest
from modelbay.server.apis.rewriting import RewrittenRequest, required_text

MAX_METADATA_CHARACTERS = 1 << 16

_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
"""A custom tool takes any text. The model sees it as a function with this one argument."""
_VENDOR_ITEMS = ("_call", "_call_output", "_search_output", "_list_tools", "_request", "_response")


class ToolName(NamedTuple):
    """A tool as the client names it. The model sees one flat name."""

    name: str
    namespace: str | None = None
    custom: bool = False

    @property
    def for_the_model(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class ResponseRequest(RewrittenRequest):
    def __init__(self, incoming: IncomingRequest) -> None:
        super().__init__(incoming, _NAMES)
        fields, stored = self.fields, json.loads(incoming.stored)
        self.id: str = stored["id"]
        self.tool_names: dict[str, ToolName] = {}
        self._referable = {item["id"]: item for output in stored["referred_to"] for item in output}
        self._instructions = (
            required_text(fields, "instructions") if "instructions" in fields else None
        )
        if self._instructions:
            self.chat.add_message("system", [text_part(self._instructions)])
        self.chat.messages += stored["messages"]
        for item in stored["output"]:
            self._read_item(Fields(item))
        tools = self._read_tools(fields)
        self._read_input()
        self.may_truncate = fields.choice("truncation", ("auto", "disabled"), "disabled") == "auto"
        self.settings = {
            "instructions": self._instructions,
            "previous_response_id": fields.text("previous_response_id"),
            "store": fields.flag("store", True),
            "metadata": _read_metadata(fields),
            "tools": tools,
            "tool_choice": self._read_tool_choice(),
            "parallel_tool_calls": fields.flag("parallel_tool_calls", True),
            "reasoning": {"effort": fields.section("reasoning").text("effort"), "summary": None},
            "text": {"format": self._read_format(fields.section("text").section("format"))},
            "truncation": "auto" if self.may_truncate else "disabled",
            "max_output_tokens": fields.integer("max_output_tokens", None, 0),
            **{name: fields.get(name) for name in ("temperature", "top_p", "top_logprobs")},
        }
        """The request fields that a response echoes."""
        self._read_options()

    @property
    def history(self) -> list[JsonObject]:
        """The messages that a later response continues from. Instructions do not carry over."""
        return self.chat.messages[bool(self._instructions) :]

    def _read_item(self, item: Fields) -> None:
        match kind := item.text("type", "message" if "role" in item else "item_reference"):
            case "message":
                role = item.choice("role", ("user", "assistant", "system", "developer"), "")
                parts = _parts(item, "content")
                if role == "assistant":
                    self.chat.add_text(parts)
                else:
                    self.chat.add_message("system" if role == "developer" else role, parts)
            case "reasoning":
                texts = item.sections("content") or item.sections("summary")
                if thinking := "\n".join(required_text(text, "text") for text in texts):
                    self.chat.add_thinking(thinking)
            case "function_call" | "custom_tool_call":
                name = ToolName(required_text(item, "name"), item.text("namespace")).for_the_model
                if kind == "function_call":
                    arguments = required_text(item, "arguments")
                else:
                    arguments = json.dumps(
                        {"input": required_text(item, "input")}, ensure_ascii=False
                    )
                self.chat.add_call(required_text(item, "call_id"), name, arguments)
            case "function_call_output" | "custom_tool_call_output":
                self.chat.add_result(item.text("call_id"), _parts(item, "output"))
            case "item_reference":
                # Each item may be used once, or a few bytes of references could expand to GBs.
                if (found := self._referable.pop(required_text(item, "id"), None)) is None:
                    raise item.error("id", "must name a stored item, once. Send the item itself")
                self._read_item(Fields(found))
            case "additional_tools":
                self._read_tools(item)
            case _ if kind.endswith(_VENDOR_ITEMS):
                self.leave_out(kind)
            case _:
                raise item.error("type", "is not a kind of item that is supported here")

    def _read_input(self) -> None:
        if isinstance(self.fields.get("input"), str):
            self.chat.add_message("user", [text_part(required_text(self.fields, "input"))])
            return
        for item in self.fields.sections("input"):
            self._read_item(item)
        if not self.chat.messages:
            raise self.fields.error("input", "must be a string, or a list of messages and items")

    def _read_tools(self, fields: Fields, namespace: str | None = None) -> list[JsonObject]:
        """Add the tools to the request, and return those that were kept, in this API's form."""
        kept = []
        for tool in fields.sections("tools"):
            kind = tool.text("type", "function")
            if kind not in ("function", "custom", "namespace"):
                self.leave_out(kind)
                continue
            name, description = required_text(tool, "name"), tool.text("description")
            shown = {"type": kind, "name": name, "description": description}
            if kind == "namespace":
                if namespace:
                    raise tool.error("type", "must be function or custom within a namespace")
                kept.append(shown | {"description": "", "tools": self._read_tools(tool, name)})
                continue
            known = ToolName(name, namespace, kind == "custom")
            self.tool_names[known.for_the_model] = known
            if known.custom:
                schema, description = _FREE_TEXT, self._with_grammar(tool, description)
            else:
                schema = tool.get("parameters")
                shown |= {"parameters": schema, "strict": tool.flag("strict")}
            self.add_tool(tool, known.for_the_model, description, ("parameters", schema))
            kept.append(shown)
        return kept

    def _with_grammar(self, tool: Fields, description: str | None) -> str | None:
        if (grammar := tool.section("format").text("definition")) is None:
            return description
        self.incoming.notice("A custom tool's grammar is shown to the model, but not enforced.")
        return f"{description or ''}\nThe input must match this grammar:\n{grammar}".strip()

    def _read_tool_choice(self) -> str | JsonObject:
        if isinstance(given := self.fields.get("tool_choice", "auto"), str):
            self.set(tool_choice=given)
            return given
        choice = self.fields.section("tool_choice")
        if choice.choice("type", ("function", "custom", "allowed_tools"), "") != "allowed_tools":
            self.set(tool_choice=self._chosen(choice))
            return {"type": choice.get("type"), "name": choice.get("name")}
        mode = choice.choice("mode", ("auto", "required"), "auto")
        tools = [t for t in choice.sections("tools") if t.text("type") in ("function", "custom")]
        allowed = {"mode": mode, "tools": list(map(self._chosen, tools))}
        self.set(tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
        if not tools and mode == "auto":
            self.set(tool_choice="none")
        names = [{"type": tool.get("type"), "name": tool.get("name")} for tool in tools]
        return {"type": "allowed_tools", "mode": mode, "tools": names}

    def _chosen(self, tool: Fields) -> JsonObject:
        name = ToolName(required_text(tool, "name"), tool.text("namespace")).for_the_model
        return {"type": "function", "function": {"name": name}}

    def _read_format(self, form: Fields) -> JsonObject:
        kind = form.choice("type", ("text", "json_object", "json_schema"), "text")
        if kind != "json_schema":
            self.set(response_format={"type": kind} if kind == "json_object" else None)
            return {"type": kind}
        schema = {"name": form.text("name", "reply"), "schema": form.get("schema")}
        self.set(response_format={"type": kind, "json_schema": schema})
        return {"type": kind, **schema, "strict": form.flag("strict")}

    def _read_options(self) -> None:
        fields, settings = self.fields, self.settings
        if not isinstance(include := fields.get("include", []), list):
            raise fields.error("include", "must be a list of strings")
        scored = "message.output_text.logprobs" in include or settings["top_logprobs"]
        self.set(
            max_tokens=settings["max_output_tokens"],
            reasoning_effort=settings["reasoning"]["effort"],
            logprobs=True if scored else None,
            **{
                n: settings[n]
                for n in ("temperature", "top_p", "top_logprobs", "parallel_tool_calls")
            },
        )
        if "conversation" in fields:
            raise fields.error("conversation", "is not supported; use previous_response_id")
        fields.only("background", False)
        fields.only("prompt")
        fields.ignore("stream", "stream_options", "max_tool_calls", "client_metadata")
        fields.ignore("prompt_cache_options", "storage_routing", "access_programs")
        self.pass_on(fields)


def _parts(item: Fields, name: str) -> list[Part]:
    if not isinstance(item.get(name), list):
        return [text_part(required_text(item, name))]
    return [_part(part) for part in item.sections(name)]


def _part(part: Fields) -> Part:
    match part.text("type"):
        case "input_text" | "output_text" | "text":
            return text_part(required_text(part, "text"))
        case "refusal":
            return text_part(required_text(part, "refusal"))
        case "input_image" if "file_id" in part:
            raise part.error("file_id", "is not supported; send a data URI as image_url")
        case "input_image":
            return picture_part(required_text(part, "image_url"), part.text("detail"))
    raise part.error("type", "must be input_text, output_text or input_image; send a file's text")


def _read_metadata(fields: Fields) -> dict[str, str]:
    match metadata := fields.get("metadata", {}):
        case dict() if all(isinstance(value, str) for value in metadata.values()):
            if len(json.dumps(metadata)) <= MAX_METADATA_CHARACTERS:
                return metadata
    reason = f"must be an object of strings, with up to {MAX_METADATA_CHARACTERS:,} characters"
    raise fields.error("metadata", reason)
