"""Fits tools to a chat format. Where it has no place for them, they go into the messages."""

import collections
import json
import os
import weakref
from collections.abc import Sequence
from typing import Any

from modelbay.engine.api.tools.parser import CallParser
from modelbay.engine.api.tools.syntax import write_calls
from modelbay.errors import RequestError
from modelbay.plugin import Message, Tool, ToolSyntax
from modelbay.text.folding import join
from modelbay.text.tokenizer import Tokenizer

_MARK = "look_up_tide"
_QUESTION = {"role": "user", "content": "Hello"}
_probed: weakref.WeakKeyDictionary[Tokenizer, bool] = weakref.WeakKeyDictionary()


def fit_to_template(
    tokenizer: Tokenizer, messages: Sequence[Message], tools: Sequence[Tool] | None
) -> tuple[Sequence[Message], Sequence[Tool] | None]:
    used = any("tool_calls" in message or message["role"] == "tool" for message in messages)
    syntax = tokenizer._conversation.tool_syntax
    if not (tools or used):
        return messages, tools
    if tokenizer not in _probed:
        _probed[tokenizer] = _handles_tools(tokenizer, syntax)
    if _probed[tokenizer]:
        return (_one_call_a_turn(messages) if syntax.separator is None else messages), tools
    plain = _without_tool_turns(messages, syntax)
    if not tools:
        return plain, None
    guide = {"role": "system", "content": _guide(tools, syntax)}
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": join([plain[0], guide])}, *plain[1:]], None
    return [guide, *plain], None


def _rendered(tokenizer: Tokenizer, messages: list[Any], tools: Sequence[Tool] | None) -> str:
    try:
        return tokenizer.apply_chat_template(messages, tools, tokenize=False)
    except RequestError:
        return ""


def _handles_tools(tokenizer: Tokenizer, syntax: ToolSyntax) -> bool:
    """Whether the template shows tools, and writes a call in a way that can be read back."""
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
    function = {"name": _MARK, "description": "A probe.", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    call = {
        "id": "123456789",
        "type": "function",
        "function": {"name": _MARK, "arguments": {"x": 1}},
    }
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": call["id"]},
    ]
    before, after = (_rendered(tokenizer, [_QUESTION, *more], tools) for more in ([], turns))
    shared = len(os.path.commonprefix([before, after]))  # noqa: RUF071
    # The call's marker may begin as the generation prompt ends, as with "<think>".
    reply = after[max(shared - len(syntax.start), 0) :]
    found = CallParser(syntax, [_MARK]).feed(reply, final=True)[1]
    return _MARK in before and found == [(_MARK, '{"x": 1}')]


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Several calls and their results as turns of one each, for a format that has no more."""
    waiting, turns = collections.deque(messages), []
    while waiting:
        message = waiting.popleft()
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results: collections.OrderedDict[int, Message] = collections.OrderedDict()
        places: dict[str, collections.deque[int]] = collections.defaultdict(collections.deque)
        while waiting and waiting[0]["role"] == "tool":
            places[str(waiting[0].get("tool_call_id"))].append(len(results))
            results[len(results)] = waiting.popleft()
        for number, call in enumerate(calls):
            turns.append(
                {**message, "content": "" if number else message["content"], "tool_calls": [call]}
            )
            own = places[str(call.get("id"))]
            place = own.popleft() if own else -1
            if results:
                turns.append(results.pop(place if place in results else next(iter(results))))
        turns += results.values()
    return turns


def _guide(tools: Sequence[Tool], syntax: ToolSyntax) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = write_calls(syntax, [("function_name", {"argument_name": "value"})])
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{example}"
    )


def _without_tool_turns(messages: Sequence[Message], syntax: ToolSyntax) -> list[Message]:
    turns: list[list[Message]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        turn = message
        if "tool_calls" in message:
            functions = (call["function"] for call in message["tool_calls"])
            calls = write_calls(syntax, [(each["name"], each["arguments"]) for each in functions])
            turn = {"role": message["role"], "content": join([message, {"content": calls}], "\n")}
        elif message["role"] == "tool":
            around = [{"content": "<tool_response>\n"}, message, {"content": "\n</tool_response>"}]
            turn = {"role": "user", "content": join(around, "")}
        if turn["role"] == "user" and previous is not None and previous["role"] == "tool":
            turns[-1].append(turn)  # Many templates need the roles to alternate.
        else:
            turns.append([turn])
    return [{**run[0], "content": join(run, "\n")} for run in turns]
