"""Fine-tunes call tools in many ways, so the template is asked to write out a call."""

import re

from modelbay.plugin import ChatTemplate, CheckpointError, Message, RequestError, ToolSyntax

_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_CHAT: list[Message] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "2", "tool_call_id": _CALL["id"]},
]


def tool_syntax(template: ChatTemplate) -> ToolSyntax:
    try:
        text = template(_CHAT, None)
    except (RequestError, CheckpointError):  # Whoever chats will be told.
        return ToolSyntax()
    if mistral := re.search(r"\[TOOL_CALLS\] ?(?=\[\{)", text):
        return ToolSyntax(start=mistral[0], end="", form="array")
    if '{"name": "f", "parameters": ' in text:  # Llama 3.1 and later
        return ToolSyntax(start="", end="", arguments_key="parameters", separator=None)
    return ToolSyntax()
