"""Infers a model's `ToolSyntax` from how its chat template renders a known probe call."""

import contextlib
import json
import os
import re
from typing import Any

from modelbay.plugin import ToolSyntax
from modelbay.text.reply.events import Event, merged
from modelbay.text.reply.format import ID, ReplyFormat, pieces
from modelbay.text.reply.parser import ReplyParser

NAME = "look_up_tide"
ARGUMENTS = {"harbour": "Valparaiso", "offset": 8642}
PARAMETERS = {
    "type": "object",
    "properties": {
        "harbour": {"type": "string", "description": "Where."},
        "offset": {"type": "integer", "description": "When."},
    },
    "required": ["harbour"],
}
IDS = ("tide1tide", "tide2tide")
_KEY, _TEXT, _LAST_KEY, _NUMBER = (str(each) for pair in ARGUMENTS.items() for each in pair)
_NUMBERING = re.compile(rf"{'|'.join(IDS)}|(?<![\w.])[012](?![\w.])")
_LONGEST = 4096


def reads_back(format: ReplyFormat, written: str, count: int) -> bool:
    """Whether the parser finds exactly `count` probe calls in `written`, and nothing else."""
    events = ReplyParser(format, {NAME: PARAMETERS}).feed(written, final=True)
    return (
        merged(events) == [Event("call", NAME), Event("arguments", json.dumps(ARGUMENTS))] * count
    )


def infer_syntax(one: str, two: str | None) -> ToolSyntax | None:
    """The syntax of `one`, a reply with the probe call, or `None` if it cannot be inferred.

    `two` is a reply with that call twice, if the template can write one.
    """
    if len(one) > _LONGEST or len(two or "") > _LONGEST:
        return None
    for text, count in ((two, 2), (one, 1)):
        # A text that is not laid out as expected makes a search or a validator fail.
        with contextlib.suppress(ValueError):
            syntax = _syntax_of(text or "", count)
            # If the template writes the name twice, the second would be taken for part of a mark.
            if NAME not in repr(syntax) and all(
                reads_back(ReplyFormat(calls=syntax), each or "", number)
                for each, number in ((one, 1), (text, count))
            ):
                return syntax
    return None


def shared_start(one: str, other: str) -> str:
    """The common prefix of two texts. It ends between tags or words, never inside one."""
    return "".join(os.path.commonprefix([pieces(one), pieces(other)]))  # noqa: RUF071


def _shared_end(one: str, other: str) -> str:
    return "".join(os.path.commonprefix([pieces(one)[::-1], pieces(other)[::-1]])[::-1])  # noqa: RUF071


def _syntax_of(text: str, count: int) -> ToolSyntax:
    """Read the syntax's marks off a text that holds the probe call `count` times."""
    begin, end, fields = _call(text, 0)
    head, tail = _with_id_placeholder(text[:begin].lstrip()), text[end:]
    if count == 1 or fields["form"] in ("array", "python"):
        separator = None if count == 1 else ""
        return ToolSyntax(
            start=head, end=_with_id_placeholder(tail.rstrip()), separator=separator, **fields
        )
    second, last, _ = _call(text, end)
    middle, tail = (
        _with_id_placeholder(text[end:second]),
        _with_id_placeholder(text[last:].rstrip()),
    )
    start = _shared_end(head, middle).lstrip()
    middle = middle.removesuffix(start)
    ending = shared_start(tail, middle).rstrip()
    return ToolSyntax(
        opening=head.removesuffix(start),
        start=start,
        end=ending,
        separator=middle.removeprefix(ending),
        closing=tail.removeprefix(ending),
        **fields,
    )


def _call(text: str, at: int) -> tuple[int, int, dict[str, Any]]:
    """Where the next call, or list of calls, begins and ends, and its `ToolSyntax` fields."""
    name = text.index(NAME, at)
    after = name + len(NAME)
    key, number = text.index(_KEY, after), text.index(_NUMBER, after)
    last = number + len(_NUMBER)
    for bracket in re.finditer(r"[\[{]", text[at:key]):
        try:
            value, end = json.JSONDecoder().raw_decode(text, begin := at + bracket.start())
        except ValueError:
            continue
        if value == ARGUMENTS:
            return (
                name,
                end,
                {"form": "line", "after_name": _with_id_placeholder(text[after:begin])},
            )
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, dict) and NAME in first.values() and ARGUMENTS in first.values():
            keys, values = list(first), list(first.values())
            fields = {"name_key": keys[values.index(NAME)]}
            fields["arguments_key"] = keys[values.index(ARGUMENTS)]
            return begin, end, fields | {"form": "object" if first is value else "array"}
    value = text.index(_TEXT, key)
    before_value = text[key + len(_KEY) : value]
    if text[after:key] == "(":
        return text.rindex("[", at, name), text.index("]", last) + 1, {"form": "python"}
    if text[after:key] == "{":
        quote = before_value.removeprefix(":").strip()
        return name, text.index("}", last) + 1, {"form": "braces", "quote": quote}
    last_key = text.index(_LAST_KEY, value)
    between = text[value + len(_TEXT) : last_key]
    before_key = _shared_end(text[after:key], between)
    after_value = between.removesuffix(before_key)
    before_json = text[last_key + len(_LAST_KEY) : number]
    fields = {
        "form": "tags",
        "after_name": _with_id_placeholder(text[after:key].removesuffix(before_key)),
    }
    fields |= {"before_key": before_key, "before_value": before_value, "after_value": after_value}
    fields |= {} if before_json == before_value else {"before_json": before_json}
    return name, last + len(shared_start(text[last:], after_value)), fields


def _with_id_placeholder(mark: str) -> str:
    """The mark with `{id}` in place of a probe call's id or index."""
    return _NUMBERING.sub(ID, mark)
