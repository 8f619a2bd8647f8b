"""Tools in InternLM2's chat format. The checkpoint's template knows only roles and contents."""

import json
from collections.abc import Sequence

from modelbay.plugin import ChatTemplate, Message, Tool, ToolSyntax

TOOL_SYNTAX = ToolSyntax(
    start="<|action_start|><|plugin|>\n",
    end="<|action_end|>",
    arguments_key="parameters",
    separator=None,
)


def render(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> str:
    turns = [_turn(message) for message in messages]
    if tools:
        listing = json.dumps([tool["function"] for tool in tools], ensure_ascii=False, indent=4)
        after_system = 1 if turns[0]["role"] == "system" else 0
        turns.insert(after_system, {"role": "system name=<|plugin|>", "content": listing + "\n"})
    return template(turns, None)


def _turn(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "environment name=<|plugin|>", "content": message["content"]}
    content = message["content"]
    for call in message.get("tool_calls", ()):
        action = {"name": call["function"]["name"], "parameters": call["function"]["arguments"]}
        content += TOOL_SYNTAX.start + json.dumps(action, ensure_ascii=False) + TOOL_SYNTAX.end
    return {"role": message["role"], "content": content}
