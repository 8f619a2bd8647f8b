"""Rewrites a chat's earlier thinking, tool calls and results to suit its template."""

import collections
import hashlib
import json
import re
from collections.abc import Sequence

from modelbay.plugin import Message, ToolSyntax
from modelbay.text.folding import join
from modelbay.text.reply.inference import TemplateTraits, with_thinking
from modelbay.text.reply.writing import write_calls


def fit_history(habits: TemplateTraits, messages: Sequence[Message]) -> Sequence[Message]:
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        messages = _fit_calls(habits, messages)
    if any("reasoning_content" in message for message in messages):
        messages = [turn for message in messages for turn in _fit_thinking(habits, message)]
    return messages


def _fit_thinking(habits: TemplateTraits, message: Message) -> list[Message]:
    if "reasoning_content" not in message or habits.thinking_field is None:
        return [message]
    turns: list[Message] = []
    if message["content"] and "tool_calls" in message and not habits.takes_text_beside_thinking:
        turns, message = (
            [{"role": "assistant", "content": message["content"]}],
            {**message, "content": ""},
        )
    return [*turns, with_thinking(message, message["reasoning_content"], habits.thinking_field)]


def _fit_calls(habits: TemplateTraits, messages: Sequence[Message]) -> Sequence[Message]:
    syntax = habits.format(calls=True).calls
    if not habits.writes_calls:
        messages = [_with_calls_as_text(message, syntax) for message in messages]
        return (
            messages if habits.lists_tools and habits.shows_results else _results_as_user(messages)
        )
    if syntax.separator is None:
        messages = _one_call_a_turn(messages)
    messages = _with_ids(messages, any_id=habits.takes_any_id)
    if habits.wants_arguments_as_text:
        messages = [_with_arguments_as_text(message) for message in messages]
    return messages


def _with_ids(messages: Sequence[Message], any_id: bool) -> list[Message]:
    """Give each call and result an id. A result without one answers the next call in order.

    Unless the template takes `any_id`, ids become nine letters and digits.
    """

    def fitted(id: object) -> object:
        if any_id or re.fullmatch("[A-Za-z0-9]{9}", str(id)):
            return id
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    turns, unanswered = list[Message](), collections.deque[str]()
    for index, message in enumerate(messages):
        turn = dict(message)
        if "tool_calls" in message:
            calls = list(enumerate(message["tool_calls"]))
            ids = [call.get("id") or f"{index:05}{number:04}" for number, call in calls]
            unanswered = collections.deque(ids)
            turn["tool_calls"] = [{**call, "id": fitted(ids[number])} for number, call in calls]
        elif message["role"] == "tool":
            next_id = unanswered.popleft() if unanswered else f"{index:09}"
            turn["tool_call_id"] = fitted(message.get("tool_call_id") or next_id)
        turns.append(turn)
    return turns


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls", ()):
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Split parallel calls into turns of one call and its result, for a format without them."""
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
            said = {"role": message["role"], "content": ""} if number else message
            turns.append({**said, "tool_calls": [call]})
            own = places[str(call.get("id"))]
            place = own.popleft() if own else -1
            if results:
                turns.append(results.pop(place if place in results else next(iter(results))))
        turns += results.values()
    return turns


def _with_calls_as_text(message: Message, syntax: ToolSyntax) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = write_calls(syntax, [(each["name"], each["arguments"]) for each in functions])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": join([message, {"content": calls}], "\n")}


def _results_as_user(messages: Sequence[Message]) -> list[Message]:
    """Turn tool results into user messages, for a template that has no place for them."""
    turns: list[list[Message]] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        turn = message
        if message["role"] == "tool":
            around = [{"content": "<tool_response>\n"}, message, {"content": "\n</tool_response>"}]
            turn = {"role": "user", "content": join(around, "")}
        if turn["role"] == "user" and previous is not None and previous["role"] == "tool":
            turns[-1].append(turn)  # Many templates need the roles to alternate.
        else:
            turns.append([turn])
    return [{**run[0], "content": join(run, "\n")} for run in turns]
