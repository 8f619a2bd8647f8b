"""Calls written in a model's syntax: as text for a prompt, and as a grammar."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from modelbay.engine.api.tools.offer import Offer
from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.structure import Structure
from modelbay.plugin import ToolSyntax, Vocabulary


def write_calls(syntax: ToolSyntax, calls: Sequence[tuple[str, Any]]) -> str:
    def body(name: str, arguments: Any) -> str:
        if syntax.form == "line":
            return f"{name}\n{json.dumps(arguments, ensure_ascii=False)}"
        return json.dumps({"name": name, syntax.arguments_key: arguments}, ensure_ascii=False)

    bodies = [body(*call) for call in calls]
    if syntax.form == "array":
        bodies = [f"[{', '.join(bodies)}]"]
    return (syntax.separator or "\n").join(syntax.start + each + syntax.end for each in bodies)


def marker_tokens(syntax: ToolSyntax, vocabulary: Vocabulary) -> dict[str, int]:
    """The control tokens in the syntax's markers, by name."""
    ids = (token for text in (syntax.start, syntax.end) for token in vocabulary.encode(text))
    return {vocabulary.token_bytes(i).decode(): i for i in ids if i in vocabulary.special_ids}


def call_grammar(
    offer: Offer, syntax: ToolSyntax, tokens: Mapping[str, int], otherwise: Mapping[str, Any] | None
) -> Structure:
    """Well-formed calls; unless one is required, also text, or JSON of the schema `otherwise`."""

    def literal(text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})", text)
        return " ".join(f"<[{tokens[p]}]>" if p in tokens else json.dumps(p) for p in parts if p)

    rules, names = [], list(offer.schemas)
    for number, name in enumerate(names):
        opening = f'{{"name": {json.dumps(name)}, "{syntax.arguments_key}": '
        before, after = (f"{name}\n", "") if syntax.form == "line" else (opening, "}")
        rules.append(f"call_{number}: {literal(before)} arguments_{number} {literal(after)}")
        rules.append(f"arguments_{number}: {json_rule(offer.schemas[name])}")
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(names))))
    start, end = literal(syntax.start), literal(syntax.end)
    if syntax.form == "array":
        rules.append(f'calls: "[" call {_OTHERS if offer.parallel else ""} "]" {end}')
    elif offer.parallel and syntax.separator is not None:
        rules.append(f"calls: call {end} ({literal(syntax.separator)} {start} call {end})*")
    else:
        rules.append(f"calls: call {end}")

    marker = syntax.start.rstrip()
    if offer.required:
        rules.append(f"start: {start} calls")
    elif otherwise is not None:
        rules += [f"start: {start} calls | answer", f"answer: {json_rule(otherwise)}"]
    elif not marker:
        # Text may not begin as anything that the parser would take for a call.
        lines = " | ".join(json.dumps(f"{name}\n") for name in names)
        call_like = r"/\s*/ " + (f"({lines})" if syntax.form == "line" else r"/\{|\[\s*\{/")
        rules += ["start: calls | OTHER", f"OTHER: TEXT & ~(({call_like}) TEXT)", _TEXT]
    elif any(marker.startswith(name) for name in tokens):
        rules += [f"start: TEXT ({start} calls)?", _TEXT]
    else:
        rest = literal(syntax.start.removeprefix(marker))
        lead = f"lead[lazy]: TEXT {json.dumps(marker)}"
        rules += [f"start: TEXT | lead {rest} calls", lead, _TEXT]
    return Structure("lark", "\n".join(rules), "tools")


_OTHERS = '(", " call)*'
_TEXT = "TEXT: /(?s:.*)/"
