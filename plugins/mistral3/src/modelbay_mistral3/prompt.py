"""Mistral's chat format, for checkpoints that have no template and rely on `mistral-common`."""

import json
from collections.abc import Sequence

from modelbay.plugin import (
    Conversation,
    Message,
    PictureTag,
    RequestError,
    Thinking,
    Tool,
    Vocabulary,
)

PICTURE = PictureTag("[IMG]")
_TURNS = {
    "system": "[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]",
    "user": "[INST]{}[/INST]",
    "tool": "[TOOL_RESULTS]{}[/TOOL_RESULTS]",
    "assistant": "{}</s>",
}


def builtin_conversation(vocabulary: Vocabulary) -> Conversation:
    def has(name: str) -> bool:
        return vocabulary.token_id(name) in vocabulary.special_ids

    if not has("[SYSTEM_PROMPT]"):
        return Conversation(render=None)

    def render(messages: Sequence[Message], tools: Sequence[Tool] | None) -> str:
        text = "<s>"
        offer = f"[AVAILABLE_TOOLS]{_json(tools)}[/AVAILABLE_TOOLS]" if tools else ""
        for message in messages:
            if (role := message["role"]) not in _TURNS:
                raise RequestError(f"This chat format has no role {role!r:.40}.", param="messages")
            if role != "system":
                text, offer = text + offer, ""
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            if not isinstance(content := message["content"] or "", str):
                content = "".join(part.get("text", PICTURE.text) for part in content)
            text += _TURNS[role].format(content + _calls(calls, has("[ARGS]")))
        return text

    thinking = Thinking(start="[THINK]", end="[/THINK]") if has("[THINK]") else None
    return Conversation(
        render=render, stop_tokens=("</s>",), thinking=thinking, picture_tag=PICTURE
    )


def _calls(calls: Sequence[Message], one_by_one: bool) -> str:
    """Tool calls, each with its own marker (tokenizers with `[ARGS]`), or as one JSON list."""
    if one_by_one or not calls:
        return "".join(f"[TOOL_CALLS]{c['name']}[ARGS]{_json(c['arguments'])}" for c in calls)
    return "[TOOL_CALLS]" + _json([{"name": c["name"], "arguments": c["arguments"]} for c in calls])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
