"""The grammar of a call whose arguments are not JSON: tags, Python's keywords, or bare keys."""

import json
import re
from collections.abc import Iterator, Mapping

from modelbay.engine.api.tools.lark import TEXT, LarkBuilder
from modelbay.engine.decoding.grammar import json_rule
from modelbay.engine.decoding.schemas.walk import DEFINITIONS, mapped
from modelbay.json_types import Json
from modelbay.plugin import ToolSyntax
from modelbay.text.reply.schema_types import branches, target
from modelbay.text.reply.writing import before_value, write_value

_MOST_COUNTED = 64
"""The most keys whose presence a rule can track. llguidance keeps one bit for each."""
_MOST_CHOICES = 256
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_SPELLINGS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


class ArgumentRules:
    """Adds the Lark rules for the arguments of one tool, whose schema is `root`."""

    def __init__(self, rules: LarkBuilder, syntax: ToolSyntax, root: Mapping[str, Json]) -> None:
        self._rules, self._syntax, self._root = rules, syntax, root
        self._values: dict[str, str] = {}

    def call(self, name: str) -> str:
        syntax, literal = self._syntax, self._rules.literal
        brackets = {"tags": (syntax.after_name, ""), "python": "()", "braces": "{}"}[syntax.form]
        return f"{literal(name + brackets[0])} {self._members(self._root)} {literal(brackets[1])}"

    def _members(self, schema: Mapping[str, Json]) -> str:
        """The rule for an object's members. Each key comes at most once, in any order, since some
        models are trained to sort them."""
        rules, parts = self._rules, list(branches([schema], self._root))
        declared = {k: v for part in parts for k, v in _section(part, "properties").items()}
        whole = target(schema.get("$ref"), self._root) or schema
        required = whole.get("required", []) if isinstance(whole, Mapping) else []
        needed = dict.fromkeys(key for key in required if isinstance(key, str))
        keys = [key for key in needed | declared if declared.get(key) is not False]
        pairs = [rules.add(self._pair(key, declared.get(key, True))) for key in keys]
        stated = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        others = next((each for each in stated if each is not False), not (stated or declared))
        free = [] if others is False else [rules.add(self._pair(None, others))]
        if len(pairs) > _MOST_COUNTED:  # The finished call is checked in any case.
            pairs, free, needed = [], pairs + free, {}
        comma = rules.add(rules.literal({"tags": "", "python": ", "}.get(self._syntax.form, ",")))
        if not pairs:
            one = rules.add(" | ".join(free) or '""')
            return rules.add(f"({one} ({comma} {one})*)?") if free else one
        first, later = rules.new_name(), rules.new_name()
        end = f'"" %if is_ones([0:{len(needed)}])' if needed else '""'
        for name, before in ((first, ""), (later, comma)):
            choices = [
                f"{before} {pair} {later}::set_bit({bit}) %if bit_clear({bit})"
                for bit, pair in enumerate(pairs)
            ]
            choices += [f"{before} {pair} {later}::_" for pair in free]
            rules.define(f"{name}::_", " | ".join([end, *choices]))
        return rules.add(f"{first}::0x0")

    def _pair(self, key: str | None, schema: Json) -> str:
        """The rule for one key and its value. A key of `None` stands for any undeclared one."""
        syntax, literal = self._syntax, self._rules.literal

        def named(before: str, after: str) -> str:
            if key is None:
                return f"{literal(before)} {_OTHER_KEY} {literal(after)}"
            return literal(before + key + after)

        if syntax.form != "tags":
            return f"{named('', '=' if syntax.form == 'python' else ':')} {self._value(schema)}"
        choices = []
        for choice in self._choices(schema):
            for is_text, value in self._tagged(choice):
                choices.append(f"{named(syntax.before_key, before_value(syntax, is_text))} {value}")
        return " | ".join(choices)

    def _tagged(self, schema: Mapping[str, Json]) -> Iterator[tuple[bool, str]]:
        """Each alternative for a value in tags: whether it is a string, and its rule, which
        includes the closing marker."""
        rules, end = self._rules, self._syntax.after_value
        if spelt := self._constants(schema):
            yield from ((is_text, rules.literal(text + end)) for is_text, text in spelt)
        elif schema.get("type", "string") == "string":
            yield True, rules.text_before(self._text(schema), end)
        else:
            yield False, f"{self._json(schema)} {rules.literal(end)}"

    def _value(self, schema: Json) -> str:
        if (key := json.dumps(schema)) not in self._values:
            name = self._values[key] = self._rules.new_name()  # First, as it may refer to itself.
            self._rules.define(name, " | ".join(map(self._one_value, self._choices(schema))))
        return self._values[key]

    def _one_value(self, schema: Mapping[str, Json]) -> str:
        rules, quote, kind = self._rules, self._syntax.quote, schema.get("type")
        if spelt := self._constants(schema):
            return " | ".join(rules.literal(text) for _, text in spelt)
        if self._syntax.form != "braces":
            return self._json(schema)
        if kind == "string" and quote != '"':
            return f"{rules.literal(quote)} {rules.text_before(self._text(schema), quote)}"
        if kind == "object" and _section(schema, "properties"):
            return f'"{{" {self._members(schema)} "}}"'
        if kind == "array" and (array := self._array(schema)):
            return array
        if kind is None:
            return f"{self._one_value({'type': 'string'})} | {self._json(schema)}"
        return self._json(schema)

    def _array(self, schema: Mapping[str, Json]) -> str | None:
        """The rule for an array whose items share one schema, or `None` for any other array."""
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not isinstance(schema.get("items"), dict) or "prefixItems" in schema:
            return None
        if type(least) is not int or not (most is None or (type(most) is int and most > 1)):
            return None
        item = self._value(schema["items"])
        more = f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _constants(self, schema: Mapping[str, Json]) -> list[tuple[bool, str]]:
        """The spellings of a const, enum, boolean or null, and whether each is a string."""
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list):
            return [(isinstance(each, str), write_value(self._syntax, each)) for each in values]
        return [(False, text) for text in _SPELLINGS.get(str(schema.get("type")), ())]

    def _text(self, schema: Mapping[str, Json]) -> str:
        """A terminal for a string in which nothing is escaped."""
        parts = []
        if isinstance(pattern := schema.get("pattern"), str):
            special = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
            plain = re.sub(r"(?s)\\.|.", lambda m: special.get(m[0], m[0]), pattern[1:-1])
            parts.append(f"/{plain}/")  # Without the anchors that `rewrite_schema` added.
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if type(least) is int and type(most) in (int, type(None)) and (least or most is not None):
            parts.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        return self._rules.terminal(" & ".join(parts)) if parts else TEXT

    def _choices(self, schema: Json) -> list[Mapping[str, Json]]:
        """Flatten references and unions into alternatives, each of one type at most."""
        waiting, found = [schema], list[Mapping[str, Json]]()
        for _ in range(_MOST_CHOICES):
            if not waiting:
                return found if found else [{}]
            each = waiting.pop(0)
            if not isinstance(each, Mapping):
                found += [{}] if each else []
                continue
            inner = [target(each["$ref"], self._root) or True] if "$ref" in each else None
            key = next((k for k in ("$ref", "anyOf", "allOf") if k in each), None)
            inner = inner or (each[key] if key else None)
            if isinstance(inner, list) and (key != "allOf" or len(inner) == 1):
                rest = {name: value for name, value in each.items() if name != key}
                waiting += [rest | one if isinstance(one, dict) else one for one in inner]
            elif isinstance(kinds := each.get("type"), list) and not self._constants(each):
                waiting += [{**each, "type": kind} for kind in kinds]
            else:
                found.append(each)
        return [{}]

    def _json(self, schema: Mapping[str, Json]) -> str:
        """A `%json` rule for a subschema, with a copy of the definitions that it refers to."""
        names: dict[str, str] = {}
        waiting: list[str] = []

        def moved(each: Json, *_: str) -> Json:
            if not isinstance(each, dict):
                return each
            each = mapped({k: v for k, v in each.items() if k not in DEFINITIONS}, moved)
            if target(reference := each.get("$ref"), self._root) is not None:
                if reference not in names:
                    names[reference] = str(len(names))
                    waiting.append(reference)
                each["$ref"] = f"#/$defs/{names[reference]}"
            return each

        alone, definitions = moved(dict(schema)), {}
        for reference in waiting:
            definitions[names[reference]] = moved(target(reference, self._root))
        return self._rules.add(json_rule(alone | {"$defs": definitions}))


def _section(schema: Mapping[str, Json], key: str) -> Mapping[str, Json]:
    return schema[key] if isinstance(schema.get(key), Mapping) else {}
