"""Builds the grammar of well-formed tool calls in a model's own syntax."""

import json
from collections.abc import Mapping

from modelbay.engine.api.tools.arguments import ArgumentRules
from modelbay.engine.api.tools.lark import TEXT, LarkBuilder
from modelbay.engine.api.tools.tool_set import ToolSet
from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.schemas.rewriting import RewrittenSchema
from modelbay.engine.decoding.structure import SchemaChecks, Structure, schema_for_grammar
from modelbay.json_types import Json
from modelbay.plugin import ToolSyntax
from modelbay.text.reply.format import ReplyFormat, words

_JSON_FORMS = ("object", "array", "line")


def call_grammar(
    tool_set: ToolSet,
    format: ReplyFormat,
    tokens: Mapping[str, int],
    answer: Structure | None,
    jump_forward: bool = False,
) -> Structure:
    """A grammar for tool calls. Unless a call is required, it also allows free text, or the JSON
    that `answer` describes.

    For a format with channels, it begins at the channel's name.
    """
    syntax, rules = format.calls, LarkBuilder(tokens)
    schemas = {
        name: schema_for_grammar(schema, "tools") for name, schema in tool_set.schemas.items()
    }
    call = rules.add(" | ".join(_call(rules, syntax, *each) for each in schemas.items()))
    first, after = syntax.opening + syntax.start, syntax.end + syntax.closing
    if syntax.form in ("array", "python"):
        others = f'(", " {call})*' if tool_set.parallel else ""
        calls = rules.add(f'"[" {call} {others} {rules.literal("]" + after)}')
    elif tool_set.parallel and syntax.separator is not None:
        between = rules.literal(syntax.end + syntax.separator + syntax.start)
        calls = rules.add(f"{call} ({between} {call})* {rules.literal(after)}")
    else:
        calls = rules.add(f"{call} {rules.literal(after)}")

    start = f"{rules.literal(first)} {calls}"
    channels = format.channels
    header = rules.literal(channels.answer + channels.message) if channels else ""
    if tool_set.required:
        pass
    elif answer is not None:
        start += f" | {header} {rules.add(json_rule(answer.schemas[answer.param]))}"
    elif channels:
        start += f" | {header} {TEXT}"
    elif words(first):
        start = f"{TEXT} | {rules.text_before(TEXT, first.lstrip())} {calls}"
    else:
        start += f" | {_no_call(rules, syntax, tool_set)}"
    located = {f"tools.{name}.parameters": each.schema for name, each in schemas.items()}
    checks = SchemaChecks(
        text=answer.checks.text if answer else None, calls=_checked(tool_set, syntax, schemas)
    )
    return Structure(
        "lark",
        rules.grammar(start, jump_forward),
        "tools",
        {**located, **(answer.schemas if answer else {})},
        checks,
    )


def _call(rules: LarkBuilder, syntax: ToolSyntax, name: str, parameters: RewrittenSchema) -> str:
    if syntax.form not in _JSON_FORMS:
        return ArgumentRules(rules, syntax, parameters.schema).call(name)
    arguments = rules.add(json_rule(parameters.schema))
    if syntax.form == "line":
        return f"{rules.literal(name + syntax.after_name)} {arguments}"
    opening = json.dumps({syntax.name_key: name, syntax.arguments_key: 0}, ensure_ascii=False)
    return f'{rules.literal(opening.removesuffix("0}"))} {arguments} "}}"'


def _no_call(rules: LarkBuilder, syntax: ToolSyntax, tool_set: ToolSet) -> str:
    """A terminal for any text whose start the parser would not take for a call."""
    names = " | ".join(json.dumps(name, ensure_ascii=False) for name in tool_set.schemas)
    listed = r"/\{|\[\s*\{/" if syntax.form != "python" else rf'"["? ({names}) "("'
    named = rf"({names}) /\s*[^\w\s]|[ \t]*\n/"
    call_like = listed if syntax.form in ("object", "array", "python") else named
    return rules.terminal(rf"{TEXT} & ~(/\s*/ ({call_like}) {TEXT})")


def _checked(
    tool_set: ToolSet, syntax: ToolSyntax, schemas: Mapping[str, RewrittenSchema]
) -> dict[str, Mapping[str, Json]]:
    """The schemas of the tools whose calls must be valid, where the grammar cannot ensure that.

    If free text is allowed, a model can also spell a call's marker in ordinary tokens.
    """
    certain = tool_set.required and syntax.form in _JSON_FORMS
    return {
        name: tool_set.schemas[name]
        for name, each in schemas.items()
        if (tool_set.required or name in tool_set.strict) and (each.needs_check or not certain)
    }
