"""The grammar of well-formed calls in a model's syntax."""

import json
from collections.abc import Mapping
from typing import Any

from modelbay.engine.api.tools.arguments import ArgumentRules
from modelbay.engine.api.tools.lark import TEXT, LarkBuilder
from modelbay.engine.api.tools.offer import ToolSet
from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.schemas.holding import Held
from modelbay.engine.decoding.structure import Checks, Structure, hold
from modelbay.plugin import ToolSyntax
from modelbay.text.reply.format import ReplyFormat, words

_JSON_FORMS = ("object", "array", "line")


def call_grammar(
    offer: ToolSet,
    format: ReplyFormat,
    tokens: Mapping[str, int],
    answer: Structure | None,
    jump_forward: bool = False,
) -> Structure:
    """Well-formed calls; unless one is required, also text, or the JSON of `answer`.

    With channels, it begins at the channel's name.
    """
    syntax, rules = format.calls, LarkBuilder(tokens)
    schemas = {name: hold(schema, "tools") for name, schema in offer.schemas.items()}
    call = rules.add(" | ".join(_call(rules, syntax, *each) for each in schemas.items()))
    first, after = syntax.opening + syntax.start, syntax.end + syntax.closing
    if syntax.form in ("array", "python"):
        others = f'(", " {call})*' if offer.parallel else ""
        calls = rules.add(f'"[" {call} {others} {rules.literal("]" + after)}')
    elif offer.parallel and syntax.separator is not None:
        between = rules.literal(syntax.end + syntax.separator + syntax.start)
        calls = rules.add(f"{call} ({between} {call})* {rules.literal(after)}")
    else:
        calls = rules.add(f"{call} {rules.literal(after)}")

    start = f"{rules.literal(first)} {calls}"
    channels = format.channels
    header = rules.literal(channels.answer + channels.message) if channels else ""
    if offer.required:
        pass
    elif answer is not None:
        start += f" | {header} {rules.add(json_rule(answer.schemas[answer.param]))}"
    elif channels:
        start += f" | {header} {TEXT}"
    elif words(first):
        start = f"{TEXT} | {rules.text_before(TEXT, first.lstrip())} {calls}"
    else:
        start += f" | {_no_call(rules, syntax, offer)}"
    located = {f"tools.{name}.parameters": each.schema for name, each in schemas.items()}
    checks = Checks(
        text=answer.checks.text if answer else None, calls=_checked(offer, syntax, schemas)
    )
    return Structure(
        "lark",
        rules.grammar(start, jump_forward),
        "tools",
        {**located, **(answer.schemas if answer else {})},
        checks,
    )


def _call(rules: LarkBuilder, syntax: ToolSyntax, name: str, parameters: Held) -> str:
    if syntax.form not in _JSON_FORMS:
        return ArgumentRules(rules, syntax, parameters.schema).call(name)
    arguments = rules.add(json_rule(parameters.schema))
    if syntax.form == "line":
        return f"{rules.literal(name + syntax.after_name)} {arguments}"
    opening = json.dumps({syntax.name_key: name, syntax.arguments_key: 0}, ensure_ascii=False)
    return f'{rules.literal(opening.removesuffix("0}"))} {arguments} "}}"'


def _no_call(rules: LarkBuilder, syntax: ToolSyntax, offer: ToolSet) -> str:
    """Text that does not begin as anything that the parser would take for a call."""
    names = " | ".join(json.dumps(name, ensure_ascii=False) for name in offer.schemas)
    listed = r"/\{|\[\s*\{/" if syntax.form != "python" else rf'"["? ({names}) "("'
    named = rf"({names}) /\s*[^\w\s]|[ \t]*\n/"
    call_like = listed if syntax.form in ("object", "array", "python") else named
    return rules.terminal(rf"{TEXT} & ~(/\s*/ ({call_like}) {TEXT})")


def _checked(offer: ToolSet, syntax: ToolSyntax, schemas: Mapping[str, Held]) -> dict[str, Any]:
    """The calls that were promised to be valid, and that the grammar cannot vouch for.

    Where text is allowed, a model can also spell a call's mark in ordinary tokens.
    """
    certain = offer.required and syntax.form in _JSON_FORMS
    return {
        name: offer.schemas[name]
        for name, each in schemas.items()
        if (offer.required or name in offer.strict) and (each.needs_check or not certain)
    }
