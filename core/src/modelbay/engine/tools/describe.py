"""Tools for a model whose chat format has no place for them: they are put into the messages."""

import json
from collections.abc import Sequence
from typing import Any

from modelbay.engine.tools.syntax import write_calls
from modelbay.errors import RequestError
from modelbay.plugin import Message, Tool, ToolSyntax
from modelbay.text.tokenizer import Tokenizer

_MARK = "look_up_tide"
_QUESTION = {"role": "user", "content": "Hello"}


def fit_to_template(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> tuple[Sequence[Message], Sequence[Tool] | None]:
    used = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    parameters = {"type": "object", "properties": {}}
    function = {"name": _MARK, "description": "A probe.", "parameters": parameters}
    probe = [{"type": "function", "function": function}]
    if not (tools or used) or _shows_mark(tokenizer, [_QUESTION], probe):
        return messages, tools
    syntax = tokenizer._conversation.tool_syntax
    plain = _without_tool_turns(messages, syntax)
    if not tools:
        return plain, None
    guide = _guide(tools, syntax)
    if plain[0]["role"] == "system":
        return [_joined(plain[0], after=f"\n\n{guide}"), *plain[1:]], None
    if _shows_mark(tokenizer, [{"role": "system", "content": _MARK}, _QUESTION], None):
        return [{"role": "system", "content": guide}, *plain], None
    return [_joined(plain[0], before=f"{guide}\n\n"), *plain[1:]], None


def _shows_mark(tokenizer: Tokenizer, messages: list[Any], tools: Sequence[Tool] | None) -> bool:
    try:
        return _MARK in tokenizer.apply_chat_template(messages, tools, tokenize=False)
    except RequestError:
        return False


def _guide(tools: Sequence[Tool], syntax: ToolSyntax) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(syntax, [("function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}"
    )


def _without_tool_turns(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    plain: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        if "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = write_calls(syntax, [(each["name"], each["arguments"]) for each in functions])
            plain.append(_joined(message, after=("\n" if message["content"] else "") + calls))
        elif message["role"] == "tool":
            result = _joined({**message, "role": "user"}, "<tool_response>\n", "\n</tool_response>")
            texts = isinstance(result["content"], str)
            if texts and previous is not None and previous["role"] == "tool":
                plain[-1] = _joined(plain[-1], after="\n" + result["content"])  # Roles alternate.
            else:
                plain.append(result)
        else:
            plain.append(message)
    return plain


def _joined(message: Message, before: str = "", after: str = "") -> Message:
    content = message["content"]
    if isinstance(content, str):
        return {"role": message["role"], "content": before + content + after}
    first, last = ({"type": "text", "text": text} for text in (before, after))
    return {"role": message["role"], "content": [first, *content, last]}
