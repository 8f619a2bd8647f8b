"""Rewrites a chat so that its chat template drops no message's text.

Templates skip or refuse what they have no place for: a system message, a second one, text beside a
tool call. To find out which texts reach the prompt, the chat is rendered with a unique number in
place of each text.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence

from modelbay.errors import RequestError
from modelbay.json_types import Json
from modelbay.plugin import Message

ROLES = ("system", "user", "assistant", "tool")
_TAG = str(10**7 + secrets.randbelow(9 * 10**7))
_TAGGED = re.compile(_TAG + r"(\d{7})")

Render = Callable[[Sequence[Message]], str]


def fold(messages: Sequence[Message], render: Render) -> Sequence[Message]:
    """`messages` as they are if the template shows all their text; otherwise a rewritten chat.

    The chat is first repaired until the template accepts it. Then any text that the template drops
    is moved to a place where it is shown.
    """
    fitted = messages
    repairs = (_alternating, _one_system_message, _orderly_results, without_system_messages)
    for repair in (list, *repairs):
        fitted = repair(fitted)
        if (lost := _lost(fitted, render)) is not None:
            break
    else:
        return messages  # Rendering them then raises the template's own error.
    if not lost:
        return fitted
    for index in lost:
        if (role := fitted[index]["role"]) not in ROLES:
            raise RequestError(
                f"This model's chat format has no role {role!r:.40}. Use {', '.join(ROLES)}.",
                param="messages",
            )
    for move in (_into_own_turns, _into_neighbours, _into_parts):
        if _lost(moved := move(fitted, lost), render) == set():
            return moved
    if _lost([{"role": "user", "content": "a"}], render) and _has_no_digits(render):
        return messages
    raise RequestError(
        f"This model's chat format leaves out the text of a {fitted[min(lost)]['role']} message. "
        "Give another format with --conv-template.",
        param="messages",
    )


def join(messages: Iterable[Message], separator: str = "\n\n") -> Json:
    """The contents of several messages joined into one: a string, or a list of parts."""
    contents = [message["content"] for message in messages if message["content"]]
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    parts: list[Json] = []
    for content in contents:
        parts += _parts(separator if parts else "") + _parts(content)
    joined: list[Json] = []
    for are_texts, group in itertools.groupby(parts, lambda part: part["type"] == "text"):
        run = list(group)
        joined += _parts("".join(part["text"] for part in run)) if are_texts else run
    return joined


def without_system_messages(messages: Sequence[Message]) -> list[Message]:
    return _alternating([_as_user(message) for message in messages])


def _parts(content: Json) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content)


def _lost(messages: Sequence[Message], render: Render) -> set[int] | None:
    """The indices of the messages whose text the template drops. `None` if it refuses the chat."""
    owners: list[int] = []

    def tag(text: str, index: int) -> str:
        if not text or text.isspace():
            return text[:1]
        owners.append(index)
        return f"{_TAG}{len(owners) - 1:07}"

    def tagged(content: Json, index: int) -> Json:
        if isinstance(content, str):
            return tag(content, index)
        return [{**p, "text": tag(p["text"], index)} if "text" in p else p for p in content]

    numbered = [{**each, "content": tagged(each["content"], i)} for i, each in enumerate(messages)]
    try:
        shown = {int(found[1]) for found in _TAGGED.finditer(render(numbered))}
    except RequestError:
        return None
    return {index for number, index in enumerate(owners) if number not in shown}


def _has_no_digits(render: Render) -> bool:
    """Whether the numbers were lost by a plugin's vocabulary, and not dropped by its template."""
    try:
        return len({render([{"role": "user", "content": text}]) for text in ("a", "a a a")}) > 1
    except RequestError:
        return False


def _as_user(message: Message) -> Message:
    return {**message, "role": "user"} if message["role"] == "system" else message


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Merge adjacent messages of the same role. Tool calls and their results stay separate."""
    merged: list[Message] = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool" or len(run) == 1 or any("tool_calls" in each for each in run):
            merged += run
        else:
            merged.append({**run[0], "content": join(run)})
    return merged


def _one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Turn every system message into a user message, unless it opens the chat."""
    return _alternating([messages[0], *map(_as_user, messages[1:])])


def _orderly_results(messages: Sequence[Message]) -> list[Message]:
    """Repair the order around tool results.

    Empty replies are dropped, a result without a call becomes a user message, and a user message
    straight after a result is merged into it.
    """
    runs: list[list[Message]] = []
    for message in messages:
        role, last = message["role"], runs[-1][0] if runs else {"role": None}
        if role == "assistant" and not (message["content"] or "tool_calls" in message):
            continue
        if role == "user" and last["role"] == "tool":
            runs[-1].append(message)
        elif role == "tool" and not (last["role"] == "tool" or "tool_calls" in last):
            runs.append([{"role": "user", "content": message["content"]}])
        else:
            runs.append([message])
    orderly = [{**run[0], "content": join(run)} for run in runs]
    return _alternating(orderly or messages)


def _into_own_turns(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """Make lost system text a user message, and text beside a call a message before the call."""
    moved: list[Message] = []
    opening = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    for index, message in enumerate(messages):
        if index not in lost or (index < opening and 0 not in lost):
            moved.append(message)
        elif "tool_calls" in message:
            moved.append({"role": "assistant", "content": message["content"]})
            moved.append({**message, "content": ""})
        else:
            moved.append(_as_user(message))
    return _alternating(moved)


def _into_neighbours(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """Move each lost text into the next message that is shown if that is a user's, or else into the
    previous one."""
    shown = [i for i, message in enumerate(messages) if i not in lost and message["content"]]
    if not shown:
        return list(messages)
    groups: dict[int, list[Message]] = {index: [] for index in shown}
    for index, message in enumerate(messages):
        home = index
        if index in lost:
            after = bisect.bisect(shown, index)
            forward = after == 0 or (
                after < len(shown) and messages[shown[after]]["role"] == "user"
            )
            home = shown[after if forward else after - 1]
        groups.get(home, []).append(message)
    return [
        {**message, "content": join(groups.get(index, ()))}
        for index, message in enumerate(messages)
        if index not in lost or "tool_calls" in message
    ]


def _into_parts(messages: Sequence[Message], lost: Collection[int]) -> list[Message]:
    """Give lost contents as lists of parts, for a template that ignores plain strings."""
    return [
        {**message, "content": _parts(message["content"])} if index in lost else message
        for index, message in enumerate(messages)
    ]
