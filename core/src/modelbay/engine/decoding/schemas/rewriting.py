"""Rewrites a JSON schema as one that llguidance can enforce.

An unsupported rule is replaced by a stricter one where possible, so that every reply is still
valid. Otherwise it is dropped, and the finished reply must be validated.
"""

from collections.abc import Mapping

import attrs

from modelbay.engine.decoding.schemas.formats import FORMATS
from modelbay.engine.decoding.schemas.patterns import whole_match
from modelbay.engine.decoding.schemas.walk import DEFINITIONS, mapped, walk
from modelbay.json_types import Json, JsonObject
from modelbay.text.reply.schema_types import target

_UNENFORCED = (
    "uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else",
    "propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems",
    "unevaluatedProperties",
)  # fmt: skip
_ANNOTATIONS = ("title", "description", "default", "examples", "format")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LARGEST = 2**63 - 1024
"""The largest float below 2**63. llguidance converts a bound to both a float and an int64."""
_EXACT_INTEGERS = 2**53
_LARGEST_FRACTION = 10**15


@attrs.frozen
class RewrittenSchema:
    schema: JsonObject
    needs_check: bool
    """Whether a rule was dropped or loosened, so that the finished reply must be validated."""


def rewrite_schema(schema: Mapping[str, Json]) -> RewrittenSchema:
    rewriter = _Rewriter(schema)
    return RewrittenSchema(rewriter.rewrite(schema, shared=False), rewriter.needs_check)


def _combines(schema: Mapping[str, Json]) -> bool:
    """Whether an object's keys may be declared in several schemas at once."""
    sources = [key for key in ("properties", "$ref", *_COMBINATIONS, "if") if key in schema]
    return len(sources) > 1 or (isinstance(parts := schema.get("allOf"), list) and len(parts) > 1)


class _Rewriter:
    def __init__(self, root: Mapping[str, Json]) -> None:
        self._root, self.needs_check = root, False
        self._any_combines = any(_combines(schema) for _, schema in walk(root))

    def rewrite(self, given: Json, shared: bool) -> Json:
        """`shared`: whether other schemas may declare more keys of the same object."""
        if not isinstance(given, dict):
            return given
        shared |= _combines(given)

        def child(schema: Json, keyword: str, _: str) -> Json:
            if keyword in DEFINITIONS:
                return self.rewrite(schema, self._any_combines)
            return schema if keyword in _UNENFORCED else self.rewrite(schema, shared)

        schema = mapped(given, child)
        self._keys(schema, shared)
        self._string(schema)
        self._bounds(schema)
        if "oneOf" in schema:
            # Pydantic's tagged unions cannot overlap.
            self.needs_check |= "discriminator" not in schema
            _add_rule(schema, "anyOf", schema.pop("oneOf"))
        if schema.get("uniqueItems") is False:
            del schema["uniqueItems"]
        self.needs_check |= any(key in schema for key in _UNENFORCED)
        return {
            key: value for key, value in schema.items() if key not in _UNENFORCED + _ANNOTATIONS
        }

    def _keys(self, schema: JsonObject, shared: bool) -> None:
        """Turn `propertyNames` into supported rules, and forbid undeclared keys if it is safe."""
        declared, required = schema.get("properties"), schema.get("required", [])
        if not isinstance(required, list):  # In draft 3 it was a flag of the property.
            del schema["required"]
            required = []
        names = schema.get("propertyNames")
        names = target(names.get("$ref"), self._root) or names if isinstance(names, dict) else {}
        keys = names.get("enum", [names.get("const")]) if isinstance(names, dict) else None
        closable = not (declared or "patternProperties" in schema)
        if closable and isinstance(keys, list) and all(isinstance(key, str) for key in keys):
            declared = dict.fromkeys(keys, schema.get("additionalProperties", True))
            schema |= {"properties": declared, "additionalProperties": False}
            del schema["propertyNames"]
        elif closable and isinstance(names, dict) and isinstance(names.get("pattern"), str):
            values = schema.get("additionalProperties", True)
            schema |= {"patternProperties": {names["pattern"]: values}}
            schema["additionalProperties"] = False
        if isinstance(patterns := schema.get("patternProperties"), dict):
            schema["patternProperties"] = {self._pattern(p): v for p, v in patterns.items()}
        if not (isinstance(declared, dict) and declared):
            return
        # Else a model could go on for ever, repeating keys that nobody asked for.
        is_open = shared or any(key in schema for key in ("patternProperties", "minProperties"))
        if not is_open and all(isinstance(key, str) and key in declared for key in required):
            schema.setdefault("additionalProperties", False)
        for key in ("minProperties", "maxProperties"):
            self.needs_check |= schema.pop(key, None) is not None

    def _string(self, schema: JsonObject) -> None:
        if isinstance(schema.get("pattern"), str):
            schema["pattern"] = self._pattern(schema["pattern"])
        if isinstance(name := schema.get("format"), str) and name in FORMATS:
            _add_rule(schema, "pattern", f"^(?:{FORMATS[name]})$")

    def _pattern(self, pattern: str) -> str:
        whole, exact = whole_match(pattern)
        self.needs_check |= not exact
        return f"^{whole}$"

    def _bounds(self, schema: JsonObject) -> None:
        """Drop or tighten the numeric bounds that are too large for llguidance."""
        whole = schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
        for key in _BOUNDS:
            bound = schema.get(key)
            if not isinstance(bound, int | float) or abs(bound) < _LARGEST_FRACTION:
                continue
            if not whole or (abs(bound) > _EXACT_INTEGERS and ("inimum" in key) == (bound > 0)):
                del schema[key]
                self.needs_check = True
            elif abs(bound) > _EXACT_INTEGERS:  # Towards zero, to a number that a float holds.
                schema[key] = min(int(abs(bound)) // 1024 * 1024, _LARGEST) * (-1) ** (bound < 0)


def _add_rule(schema: JsonObject, key: str, value: Json) -> None:
    """Add a keyword to a schema, through `allOf` if it already has that keyword."""
    if key not in schema:
        schema[key] = value
    elif isinstance(others := schema.setdefault("allOf", []), list):
        schema["allOf"] = [*others, {key: value}]
