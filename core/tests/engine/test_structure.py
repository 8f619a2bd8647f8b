import concurrent.futures
import json
import random
import re

import jsonschema
import pytest

import modelbay

ASK = [{"role": "user", "content": "Answer in JSON."}]
LEAVES = [
    {"type": "string", "maxLength": 12},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25},
    {"type": "boolean"},
    {"type": "null"},
    {"enum": ["red", "grün", "蓝", 7]},
    {"const": 'say "hi"'},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"$ref": "#/$defs/size"},
]


def random_schema(chance, depth=0):
    kind = (
        "object" if depth == 0 else chance.choice(["leaf"] * 3 * depth + ["object", "array", "any"])
    )
    if kind == "object":
        names = chance.sample(
            ["name", "age", "città", "is_open", "unit price"], chance.randint(1, 2)
        )
        return {
            "type": "object",
            "properties": {name: random_schema(chance, depth + 1) for name in names},
            "required": names[: chance.randint(1, 2)],
            "additionalProperties": False,
        }
    if kind == "array":
        return {"type": "array", "items": chance.choice(LEAVES), "minItems": 1, "maxItems": 2}
    return {"anyOf": chance.sample(LEAVES, 2)} if kind == "any" else chance.choice(LEAVES)


def test_a_hundred_replies_fit_their_schemas(smollm):
    def ask(seed):
        schema = random_schema(random.Random(seed)) | {"$defs": {"size": {"enum": ["S", "M"]}}}
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        reply = smollm.chat.completions.create(
            messages=ASK, response_format=form, temperature=1, seed=seed, max_tokens=400
        )
        return schema, reply.choices[0]

    with concurrent.futures.ThreadPoolExecutor(25) as pool:
        for schema, choice in pool.map(ask, range(100)):
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema)


def test_jump_forward_saves_steps_and_changes_nothing(smollm):
    key = "the_name_of_the_largest_city_in_the_country"
    schema = {"properties": {key: {"type": "boolean"}}, "required": [key], "type": "object"}
    form = {"type": "json_object", "schema": json.dumps(schema | {"additionalProperties": False})}

    def run(jump):
        before = smollm.metrics()["steps_total"]
        reply = smollm.chat.completions.create(
            messages=ASK, response_format=form, seed=0, temperature=0, jump_forward=jump
        )
        return reply.choices[0].message.content, smollm.metrics()["steps_total"] - before

    (jumped, few), (walked, many) = run(True), run(False)
    assert jumped == walked
    assert list(json.loads(jumped)) == [key]
    assert few <= 4 < 15 <= many


@pytest.mark.parametrize(
    ("field", "pattern"),
    [
        ({"regex": r" (é|😀){2}[0-9]{3}"}, r" (é|😀){2}[0-9]{3}"),
        ({"grammar": 'root ::= "(" [a-c] ("," [a-c]){2} ")"'}, r"\([a-c](,[a-c]){2}\)"),
        ({"grammar": 'start: "yes" | "no"'}, "yes|no"),
    ],
)
def test_even_a_random_model_follows_a_grammar(engine, field, pattern):
    for choice in engine.chat.completions.create(
        messages=ASK, n=8, temperature=1, seed=0, **field
    ).choices:
        assert re.fullmatch(pattern, choice.message.content)
        assert choice.finish_reason == "stop"


def test_json_object_is_an_object(smollm):
    messages = [{"role": "user", "content": "Give the name and age of a person as JSON."}]
    form = {"type": "json_object"}
    reply = smollm.chat.completions.create(
        messages=messages, response_format=form, temperature=0, max_tokens=200
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "("}, "regex cannot be used"),
        ({"grammar": "root ::= missing"}, "grammar cannot be used"),
        ({"regex": "a", "grammar": 'start: "a"'}, "not both"),
        ({"regex": "a" * 300_000}, "the limit is 256000"),
        ({"response_format": {"type": "yaml"}}, "type must be one of"),
        ({"response_format": {"type": "json_object", "schema": "{"}}, "not valid JSON"),
        ({"response_format": {"type": "json_object", "schema": {"type": "map"}}}, "type: map"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "schema is required"),
    ],
)
def test_what_cannot_be_enforced_is_refused(engine, fields, message):
    with pytest.raises(modelbay.RequestError, match=message):
        engine.chat.completions.create(messages=ASK, **fields)
