"""Schemas as Pydantic writes them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
import regex
import tiny

import modelbay
from modelbay.engine.decoding.schemas.checking import broken_rule
from modelbay.engine.decoding.schemas.formats import FORMATS
from modelbay.engine.decoding.schemas.patterns import whole_match
from modelbay.engine.decoding.schemas.rewriting import rewrite_schema

ASK = [{"role": "user", "content": "Go"}]


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


def bounded(kind, **bounds):
    return Annotated[kind, pydantic.Field(**bounds)]


TYPES = {
    "set": bounded(set[bounded(int, ge=10**6, le=10**7)], max_length=3),
    "enum keys": dict[Colour, bool],
    "literal keys": dict[Literal["a", "b"], bool],
    "uuid4": pydantic.UUID4,
    "uuid": uuid.UUID,
    "path": pathlib.Path,
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "address": pydantic.IPvAnyAddress,
    "interface": ipaddress.IPv6Interface,
    "boundary": bounded(str, pattern=r"\b[a-c]{2}\b", max_length=6),
    "int64": bounded(int, ge=-(2**63), le=2**63 - 1),
    "uint64": bounded(int, ge=0, lt=2**64),
    "date": datetime.date,
    "time": datetime.time,
    "datetime": datetime.datetime,
    "timedelta": datetime.timedelta,
    "union": bounded(Cat | Dog, discriminator="kind"),
    "tuple": tuple[bool, Colour],
}


def answer(engine, schema, **fields):
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    ends = dict.fromkeys(engine.tokenizer.encode('",]}', False), 6)  # Soon.
    fields = {"temperature": 1, "seed": 0, "logit_bias": ends | {tiny.END: 6}} | fields
    return engine.chat.completions.create(messages=ASK, response_format=form, **fields).choices


@pytest.mark.parametrize("name", TYPES)
def test_any_model_writes_a_valid_value(engine, name):
    model = pydantic.create_model("Answer", value=TYPES[name])
    for choice in answer(engine, model.model_json_schema(), n=4):
        assert choice.finish_reason == "stop"
        model.model_validate_json(choice.message.content)
        assert list(json.loads(choice.message.content)) == ["value"]


@pytest.mark.parametrize(
    "kind",
    [
        decimal.Decimal,
        pydantic.HttpUrl,
        pydantic.Json,
        dict[uuid.UUID, int],
        dict[bounded(str, pattern="^a"), int],
        bounded(float, ge=-1.7e308, le=1.7e308),
        pydantic.Base64Str,
        frozenset[Colour],
        pydantic.FilePath,
    ],
)
def test_other_types_are_served(engine, kind):
    schema = pydantic.create_model("Answer", value=kind).model_json_schema()
    assert answer(engine, schema, max_tokens=3)[0].message.content.startswith("{")


def test_a_time_cannot_run_on_in_zeros(engine):
    zero, point = engine.tokenizer.encode("0.", False)[-2:]
    (choice,) = answer(
        engine, {"type": "string", "format": "time"}, logit_bias={zero: 50, point: 50}
    )
    assert choice.message.content.startswith('"00:00:00.000000')
    assert choice.finish_reason == "stop"


def test_exactly_the_days_of_the_calendar_are_dates():
    for year in (0, 1, 4, 100, 400, 1900, 2000, 2023, 2024, 9999):
        for month, day in ((m, d) for m in range(14) for d in range(33)):
            text = f"{year:04}-{month:02}-{day:02}"
            try:
                exists = bool(datetime.date.fromisoformat(text))
            except ValueError:
                exists = False
            assert bool(re.fullmatch(FORMATS["date"], text)) == exists, text


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_breaks_a_rule_beyond_the_grammar_is_an_error(engine, stream):
    twins = {
        "type": "array",
        "items": {"const": 1},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    schema = {"type": "object", "properties": {"tags": twins}, "required": ["tags"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for fields in (
        {"response_format": {"type": "json_object", "schema": schema}},
        {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False},
    ):
        with pytest.raises(modelbay.RequestError, match=r"\$\.tags.*non-unique") as caught:
            list(engine.chat.completions.create(messages=ASK, stream=stream, **fields))
        assert caught.value.code == "invalid_reply"
    assert answer(engine, schema, max_tokens=3)[0].finish_reason == "length"


def test_the_check_counts_exactly_and_fetches_nothing():
    assert broken_rule('{"multipleOf": 0.1}', "0.3") == ""
    assert broken_rule('{"type": "integer"}', "1.0") == ""
    assert broken_rule('{"pattern": "^\\\\p{L}$"}', '"é"') == ""
    assert "is not a date" in broken_rule('{"format": "date"}', '"2023-02-29"')
    assert "Unresolvable" in broken_rule('{"not": {"$ref": "absent.json"}}', "1")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"type": "str"}, "Invalid type: str"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"$ref": "#/$defs/absent"}, "does not exist"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength"),
    ],
)
def test_a_refusal_names_the_field(engine, fault, cause):
    inner = {"type": "object", "properties": {"fine": {}, "zip": fault}, "required": ["zip"]}
    schema = {"type": "object", "properties": {"home": inner}, "required": ["home"]}
    with pytest.raises(
        modelbay.RequestError, match=rf"home\.properties\.zip cannot be used.*{cause}"
    ):
        answer(engine, schema)


def test_keys_that_several_schemas_declare_are_not_shut_out(engine):
    one, other = ({"properties": {key: {"const": 1}}, "required": [key]} for key in "ab")
    schema = {"type": "object", "allOf": [{"$ref": "#/$defs/one"}, other], "$defs": {"one": one}}
    assert answer(engine, schema, max_tokens=15)[0].message.content.startswith('{"a": 1, "b": 1')
    assert "additionalProperties" not in rewrite_schema(one | {"required": ["a", "z"]}).schema


def test_a_pattern_that_is_called_exact_matches_the_same_strings():
    chance = random.Random(0)
    atoms = [
        "a",
        "b+",
        "[^a]",
        "[$^]",
        r"\.",
        "(a|b)",
        "(?=a)",
        "(?<!(b))",
        r"\b",
        "|",
        "^",
        "$",
        "(a$)",
    ]
    for _ in range(1000):
        pattern = "".join(chance.choices(atoms, k=chance.randint(1, 4)))
        whole, exact = whole_match(pattern)
        for text in ("".join(chance.choices("ab. $", k=chance.randint(0, 4))) for _ in range(10)):
            if exact:
                assert bool(regex.fullmatch(whole, text)) == bool(regex.search(pattern, text))
