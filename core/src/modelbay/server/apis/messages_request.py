"""Rewrites a request to Anthropic's Messages API as a chat request."""

import json

from modelbay.fields import Fields
from modelbay.json_types import JsonObject
from modelbay.server.apis.history import Part, base64_picture_part, picture_part, text_part
from modelbay.server.apis.responder import IncomingRequest
from modelbay.server.apis.rewriting import RewrittenRequest, required_text

_NAMES = {
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format",
}
_BILLING_LINE = "x-anthropic-billing-header:"


def read_request(incoming: IncomingRequest) -> RewrittenRequest:
    """Read every field but `stream`, which the caller reads."""
    request = RewrittenRequest(incoming, _NAMES)
    fields = request.fields
    # Claude Code starts with a line for the vendor's accounts. It changes with each request, and
    # would keep all that follows out of the prefix cache.
    system = _parts(request, fields, "system")
    if system := [part for part in system if not _is_billing_line(part)]:
        request.chat.add_message("system", system)
    if not (messages := fields.sections("messages")):
        raise fields.error("messages", 'must be a list such as [{"role": "user", "content": "Hi"}]')
    for message in messages:
        _read_message(request, message)
    request.set(continue_final_message=request.chat.ends_in_a_reply or None)
    _read_tools(request)
    output = fields.section("output_config")
    _read_thinking(request, fields.section("thinking"), output.text("effort"))
    form = output.section("format") if "format" in output else fields.section("output_format")
    if "type" in form or "schema" in form:
        form.choice("type", ("json_schema",), "json_schema")
        request.set(
            response_format={"type": "json_schema", "json_schema": {"schema": form.get("schema")}}
        )
    request.set(
        max_tokens=fields.integer("max_tokens", None, 0),
        stop=fields.get("stop_sequences"),
        user=fields.section("metadata").text("user_id"),
    )
    if fields.get("mcp_servers"):
        request.leave_out("mcp")
    fields.ignore("cache_control", "container", "context_management", "diagnostics", "speed")
    fields.ignore("inference_geo", "service_tier", "billing_policy", "fallbacks", "stream")
    request.pass_on(fields)
    return request


def _is_billing_line(part: Part) -> bool:
    text = part.get("text", "")
    return text.startswith(_BILLING_LINE) and "\n" not in text.strip()


def _blocks(fields: Fields, name: str) -> list[Fields]:
    if isinstance(fields.get(name), str):
        return [Fields({"type": "text", "text": required_text(fields, name)})]
    return fields.sections(name)


def _parts(request: RewrittenRequest, fields: Fields, name: str) -> list[Part]:
    return [part for block in _blocks(fields, name) for part in _read_block(request, block)]


def _read_message(request: RewrittenRequest, message: Fields) -> None:
    role = message.choice("role", ("user", "assistant", "system"), "")
    if "content" not in message and role != "system":
        raise message.error("content", "is required")
    blocks, parts = _blocks(message, "content"), []
    for block in blocks:
        match role, block.text("type"):
            case "assistant", "thinking":
                request.chat.add_thinking(required_text(block, "thinking"))
            case "assistant", "redacted_thinking":
                pass  # Only the vendor can read it.
            case "assistant", "tool_use":
                arguments = json.dumps(block.get("input", {}), ensure_ascii=False)
                request.chat.add_call(
                    required_text(block, "id"), required_text(block, "name"), arguments
                )
            case "assistant", _:
                request.chat.add_text(_read_block(request, block))
            case "user", "tool_result":
                result = _parts(request, block, "content")
                failed = [text_part("The tool failed.")] if block.flag("is_error") else []
                request.chat.add_result(required_text(block, "tool_use_id"), failed + result)
            case _:
                parts += _read_block(request, block)
    if parts:
        request.chat.add_message(role, parts)


def _read_block(request: RewrittenRequest, block: Fields) -> list[Part]:
    match kind := required_text(block, "type"):
        case "text":
            return [text_part(required_text(block, "text"))]
        case "image":
            source = block.section("source")
            if source.choice("type", ("base64", "url"), "") == "url":
                return [picture_part(required_text(source, "url"))]
            return [base64_picture_part(required_text(source, "data"))]
        case "document":
            source, heading = block.section("source"), _heading(block, "title", "context")
            if source.text("type") == "content":
                return heading + _parts(request, source, "content")
            if source.text("type") != "text":
                raise source.error("type", "must be text or content; send a PDF's text instead")
            return [*heading, text_part(required_text(source, "data"))]
        case "search_result":
            return _heading(block, "title", "source") + _parts(request, block, "content")
        case "tool_reference":
            return [text_part(required_text(block, "tool_name"))]
    if kind in ("server_tool_use", "mcp_tool_use") or kind.endswith("_tool_result"):
        request.leave_out(block.text("name", kind))
        return []
    raise block.error("type", "is not a kind of block that is supported here")


def _heading(block: Fields, *names: str) -> list[Part]:
    return [text_part(required_text(block, name)) for name in names if name in block]


def _read_tools(request: RewrittenRequest) -> None:
    for tool in request.fields.sections("tools"):
        if (kind := tool.text("type", "custom")) != "custom":
            request.leave_out(kind)
            continue
        schema = "input_schema", tool.get("input_schema")
        request.add_tool(tool, required_text(tool, "name"), tool.text("description"), schema)
    choice = request.fields.section("tool_choice")
    chosen: str | JsonObject = choice.choice("type", ("auto", "any", "tool", "none"), "auto")
    if chosen == "tool":
        chosen = {"type": "function", "function": {"name": required_text(choice, "name")}}
    request.set(
        tool_choice="required" if chosen == "any" else chosen,
        parallel_tool_calls=not choice.flag("disable_parallel_tool_use"),
    )


def _read_thinking(request: RewrittenRequest, thinking: Fields, effort: str | None) -> None:
    """Thinking is off unless asked for, since programs take the first block to be the text."""
    kinds = ("enabled", "adaptive", "between_tools", "disabled")
    if thinking.choice("type", kinds, "disabled") != "disabled":
        budget = thinking.integer("budget_tokens", None, 0)
        request.set(reasoning_effort=effort or "medium", thinking_token_budget=budget)
    elif "reasoning_effort" not in request.fields:
        request.set(reasoning_effort="none")
