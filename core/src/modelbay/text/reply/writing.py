"""Writes calls as a model would, for a chat format that does not write them itself."""

import json
from collections.abc import Mapping, Sequence

from modelbay.json_types import Json
from modelbay.plugin import ToolSyntax
from modelbay.text.reply.format import ID


def write_calls(syntax: ToolSyntax, calls: Sequence[tuple[str, Mapping[str, Json]]]) -> str:
    def mark(text: str, number: int) -> str:
        return text.replace(ID, str(number))

    bodies = [
        _body(syntax, name, mark(syntax.after_name, number), arguments)
        for number, (name, arguments) in enumerate(calls)
    ]
    if syntax.form in ("array", "python"):
        bodies = [f"[{', '.join(bodies)}]"]
    framed = (mark(syntax.start, n) + each + mark(syntax.end, n) for n, each in enumerate(bodies))
    separator = "\n" if syntax.separator is None else syntax.separator
    return syntax.opening + separator.join(framed) + syntax.closing


def write_value(syntax: ToolSyntax, value: Json) -> str:
    """An argument's value, as this syntax writes it in a call."""
    match syntax.form, value:
        case "python", _:
            return repr(value)
        case "tags", str():
            return value
        case "braces", str() if syntax.quote != '"':
            return syntax.quote + value + syntax.quote
        case "braces", Mapping():
            return "{" + ",".join(f"{k}:{write_value(syntax, v)}" for k, v in value.items()) + "}"
        case "braces", list():
            return "[" + ",".join(write_value(syntax, each) for each in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def before_value(syntax: ToolSyntax, is_text: bool) -> str:
    return syntax.before_value if is_text else syntax.before_json or syntax.before_value


def _body(syntax: ToolSyntax, name: str, after_name: str, arguments: Mapping[str, Json]) -> str:
    match syntax.form:
        case "line":
            return name + after_name + write_value(syntax, arguments)
        case "braces":
            return name + write_value(syntax, arguments)
        case "python":
            keywords = (f"{key}={write_value(syntax, value)}" for key, value in arguments.items())
            return f"{name}({', '.join(keywords)})"
        case "tags":
            texts = [name, after_name]
            for key, value in arguments.items():
                texts += [syntax.before_key, key, before_value(syntax, isinstance(value, str))]
                texts += [write_value(syntax, value), syntax.after_value]
            return "".join(texts)
    return write_value(syntax, {syntax.name_key: name, syntax.arguments_key: arguments})
