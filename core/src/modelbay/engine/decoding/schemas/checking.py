"""Validates finished replies, and locates errors in schemas. This runs in the matcher's process."""

import decimal
import json
from collections.abc import Iterator

import jsonschema  # type: ignore[import-untyped]
import llguidance
import referencing
import regex

from modelbay.engine.decoding.schemas.formats import FORMATS
from modelbay.engine.decoding.schemas.walk import mapped, walk
from modelbay.json_types import Json, JsonObject


def _pattern(validator: object, pattern: str, value: Json, _: object) -> Iterator[Exception]:
    """Python's own `re` lacks `\\p{L}` and `(?<name>`, which schemas may use."""
    if isinstance(value, str) and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r:.80} does not match {pattern!r}")


def _format(validator: object, name: str, value: Json, _: object) -> Iterator[Exception]:
    if isinstance(value, str) and name in FORMATS and not regex.fullmatch(FORMATS[name], value):
        yield jsonschema.ValidationError(f"{value!r:.80} is not a {name}")


def _exact(text: str) -> Json:
    """Parse JSON with decimals instead of floats, in which 0.3 is no multiple of 0.1."""

    def number(digits: str) -> decimal.Decimal | int:
        value = decimal.Decimal(digits)
        return int(value) if value.adjusted() < 400 and value == value.to_integral() else value

    return json.loads(text, parse_float=number)


def broken_rule(schema_text: str, reply: str) -> str:
    """Where and how a reply is invalid; empty if it is valid."""
    schema = _exact(schema_text)
    for _, each in walk(schema):
        if not isinstance(each.get("required", []), list):
            del each["required"]
    try:
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        if any(isinstance(each.get("items"), list) for _, each in walk(schema)):
            draft = jsonschema.Draft201909Validator
        schema.pop("$schema", None)  # Or a reference to the root would go back to that draft's.
        extended = jsonschema.validators.extend(draft, {"pattern": _pattern, "format": _format})
        # Without a registry of its own, a validator fetches what a reference names.
        errors = extended(schema, registry=referencing.Registry()).iter_errors(_exact(reply))
        error = jsonschema.exceptions.best_match(errors)
    except MemoryError:
        raise
    except Exception as failure:  # A malformed schema can raise nearly anything.
        return f"it could not be checked ({type(failure).__name__}: {failure!s:.100})"
    return f"at {error.json_path:.100}, {error.message:.200}" if error else ""


def culprit(schemas: JsonObject, problem: str) -> tuple[str, str]:
    """The path of the subschema that alone causes a grammar's error, or "", and the cause."""
    cause = _cause(problem)
    for name, root in schemas.items():
        for path, schema in walk(root, name):
            if isinstance(reference := schema.get("$ref"), str):
                if f"'{reference.removeprefix('#')}'" in cause or f"'{reference}'" in cause:
                    return path, cause
                continue
            alone = json.dumps(mapped(schema, lambda child, *_: child is not False))
            own = _cause(llguidance.LLMatcher.validate_grammar(f"start: %json {alone}"))
            # For a value that cannot exist, the whole schema blames its outermost key.
            if own == cause or all(each.startswith("Unsatisfiable") for each in (own, cause)):
                return path, own
    return "", cause


def _cause(problem: str) -> str:
    """llguidance's message, less the excerpt of a grammar that the user did not write."""
    if found := regex.search(r"^error: (.*)", problem, regex.MULTILINE):
        return f"its pattern is not valid: {found[1]}"
    message = regex.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", problem)
    return message.split("\n")[0]
