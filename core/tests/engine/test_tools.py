import contextlib
import json
import time

import jsonschema
import numpy as np
import pytest
import tiny
from reply_templates import TEMPLATES, tokenizer_with

import modelbay
from modelbay.engine.api.history import fit_history
from modelbay.engine.api.prompt import Chat
from modelbay.engine.api.tools.describe import fit_tools
from modelbay.engine.api.tools.grammar import call_grammar
from modelbay.engine.api.tools.tool_set import ToolSet
from modelbay.fields import Fields
from modelbay.plugin import ToolSyntax
from modelbay.text.encoding import PromptLimit
from modelbay.text.reply.writing import write_calls

STATED = {
    "line": ToolSyntax(start="", end="", form="line", separator=None),
    "tokens": ToolSyntax(start="<|im_start|><s>\n", end="<s>", arguments_key="parameters"),
}
UNIT = {
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
    {"type": "function", "function": {"name": "clock"}},
]
ASK = [{"role": "user", "content": "Is it warm?"}]


PLACE = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[A-Z]{2}/[0-9]$"},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        "note": {"type": "string", "maxLength": 3},
        "near": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
        "sure": {"type": "boolean"},
    },
    "required": ["code", "near"],
    "$defs": {
        "point": {
            "type": "object",
            "properties": {
                "x": {"type": "integer", "minimum": 0, "maximum": 9},
                "y": UNIT | {"type": "object"},
            },
            "required": ["x"],
        }
    },
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """With room for the tools' descriptions, at a token for each byte."""
    folder = tiny.write_llama(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096)
    with modelbay.Engine(folder, quantization="q8") as running:
        yield running


@pytest.fixture(params=[*TEMPLATES, *STATED])
def tokenizer(request, engine, monkeypatch):
    """The engine's, with each syntax in turn."""
    name = request.param
    stated = {"tool_syntax": STATED[name]} if name in STATED else {}
    made = tokenizer_with(tiny.TEMPLATE if stated else name, engine.tokenizer, **stated)
    monkeypatch.setattr(engine._model, "tokenizer", made)
    return made


def prompt(tokenizer, messages, tools=None):
    parts, _ = Chat.read(Fields({"messages": messages})).encode(
        tokenizer, tools, PromptLimit(9999, "")
    )
    return tokenizer.decode(parts)


def called(arguments, id="call_0123456789abcdef", **more):
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": id, "content": "(result)"}
    return [{"role": "assistant", "tool_calls": [call], **more}, result]


def test_a_required_call_is_valid_from_any_model(engine, tokenizer):
    tools = [*TOOLS, {"type": "function", "function": {"name": "place", "parameters": PLACE}}]
    schemas = {"weather": UNIT, "clock": {"maxProperties": 0}, "place": PLACE}
    fields = {"messages": ASK, "tools": tools, "n": 3, "seed": 1, "temperature": 1}
    fields |= {"logit_bias": {tiny.END: 3}, "thinking_token_budget": 2}
    named = {"type": "function", "function": {"name": "place"}}
    for choice in ("required", named):
        whole = engine.chat.completions.create(tool_choice=choice, **fields).choices
        for each in whole:
            assert (each.finish_reason, each.message.content) == ("tool_calls", None)
            for call in each.message.tool_calls:
                arguments = json.loads(call.function.arguments)
                closed = schemas[call.function.name] | {"additionalProperties": False}
                jsonschema.validate(arguments, closed)
    assert [[c.function.name for c in each.message.tool_calls] for each in whole] == [["place"]] * 3


def test_a_strict_tool_allows_text_and_right_calls_only(engine, tokenizer):
    offer, format = ToolSet.read(Fields({"tools": TOOLS})), tokenizer._traits.format(calls=True)
    tokens = format.control_tokens(tokenizer._vocabulary, calls=True)
    constraint = engine._model.constraint(call_grammar(offer, format, tokens, None))

    def accepts(text):
        with contextlib.closing(constraint.new_reply()) as reply:
            for token in [*tokenizer.encode(text), tiny.END]:
                reply.mask(logits := np.zeros(tiny.LLAMA["vocab_size"]))
                if logits[token]:
                    return False
                reply.consume(token, jump=False)
                while reply.poll() is None:
                    time.sleep(0.001)
                if reply.complete:
                    return True

    assert accepts("final<|message|>" * bool(format.channels) + "It is {warm}.")
    right, wrong = (write_calls(format.calls, [("weather", {"unit": unit})]) for unit in "CK")
    assert accepts(right)
    assert not accepts(wrong)
    if format.calls.form == "object" and not format.calls.start:  # The parser would read these.
        assert not accepts('{"type": "function", "name": "weather", "parameters": {}}')
        assert not accepts(' [{"name": "weather"}]')


@pytest.mark.parametrize("arguments", ['{"unit": "(cut', "", "null", '["(cut"]', None])
def test_what_agents_send_back_reaches_every_template(tokenizer, arguments):
    thought = {"content": "(text)", "reasoning": "(thought)"}
    chat = [*ASK, *called(arguments, **thought), *called("{}", id=None), *ASK]
    text = prompt(tokenizer, chat, TOOLS)
    assert text.count("(result)") == 2
    assert text.count("(text)") == 1
    assert text.count("(cut") == ("(cut" in (arguments or ""))
    assert text.count("(thought)") == tokenizer.thinks


def test_a_template_without_tools_gets_them_in_the_messages(engine):
    habits = engine.tokenizer._traits
    call = {"id": "1", "function": {"name": "clock", "arguments": {}}}
    results = [{"role": "tool", "content": text} for text in ("noon", "dry")]
    chat = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]
    assert len(fit_history(habits, chat + ASK)) == 3  # Roles alternate.
    messages, tools = fit_tools(habits, fit_history(habits, chat), TOOLS)
    assert tools is None
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert json.dumps(TOOLS[0]) in messages[0]["content"]
    assert messages[2]["content"] == '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert messages[3]["content"] == (
        "<tool_response>\nnoon\n</tool_response>\n<tool_response>\ndry\n</tool_response>"
    )


def test_a_template_gets_the_tools_only_if_its_calls_can_be_read(engine):
    readable = TEMPLATES["object"]
    assert fit_tools(tokenizer_with(readable, engine.tokenizer)._traits, ASK, TOOLS) == (ASK, TOOLS)
    other = tokenizer_with(readable.replace("f | tojson", "f.name"), engine.tokenizer)
    messages, tools = fit_tools(other._traits, ASK, TOOLS)
    assert (tools, "<tools>" in messages[0]["content"]) == (None, True)


def test_a_template_that_lists_no_tools_has_them_described_in_its_own_syntax(engine):
    tokenizer = tokenizer_with(TEMPLATES["keys"].replace("if tools", "if false"), engine.tokenizer)
    text = prompt(tokenizer, [*ASK, *called('{"unit": "C"}')], TOOLS)
    assert "<tool_call>function_name<arg_key>argument_name</arg_key>" in text
    assert "<|im_start|>tool\n(result)" in text


def test_a_loose_schema_is_completed_for_a_template_that_needs_it(engine):
    listing = (
        "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}{{ k + '=' + p.type }}"
        "{% endfor %};{% endfor %}"
    )
    template = TEMPLATES["object"].replace("{{ tools | tojson }}", listing)
    text = prompt(tokenizer_with(template, engine.tokenizer), ASK, TOOLS)
    assert "weather:unit=any;clock:;" in text


def test_a_user_may_follow_a_result_where_roles_must_alternate(engine):
    check = (
        "{% for m in messages if m.role == 'user' or m.role == 'assistant' and not m.tool_calls %}"
        "{{ raise_exception('No') if (m.role == 'user') != loop.index0 is even }}{% endfor %}"
    )
    tokenizer = tokenizer_with(check + TEMPLATES["array"], engine.tokenizer)
    text = prompt(tokenizer, [*ASK, *called("{}"), {"role": "user", "content": "(more)"}])
    assert "(result)\n\n(more)" in text


def test_several_calls_become_turns_where_a_turn_holds_one(engine):
    habits = tokenizer_with("bare object", engine.tokenizer)._traits
    calls = [{"id": id, "function": {"name": "clock", "arguments": {}}} for id in "ab"]
    results = [{"role": "tool", "content": id, "tool_call_id": id} for id in "ba"]
    asked = {"role": "assistant", "content": "", "tool_calls": calls}
    first, second = (asked | {"tool_calls": [call]} for call in calls)
    messages = fit_history(habits, [*ASK, asked, *results])
    assert messages == [*ASK, first, results[1], second, results[0]]


def test_only_an_allowed_tool_is_called(engine):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    fields = {"messages": ASK, "tools": TOOLS, "n": 4, "temperature": 1, "seed": 0}
    reply = engine.chat.completions.create(tool_choice=choice, parallel_tool_calls=False, **fields)
    assert [each.message.tool_calls[0].function.name for each in reply.choices] == ["clock"] * 4
    offering_all = engine.chat.completions.create(max_tokens=1, **fields)
    assert reply.usage.prompt_tokens == offering_all.usage.prompt_tokens


def test_the_older_functions_get_the_older_reply(engine):
    fields = {"functions": [TOOLS[1]["function"]], "function_call": {"name": "clock"}}
    (choice,) = engine.chat.completions.create(messages=ASK, **fields).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.model_dump() == {"name": "clock", "arguments": "{}"}
    chat = [*ASK, choice.message, {"role": "function", "name": "clock", "content": "noon"}]
    chunks = engine.chat.completions.create(messages=chat, stream=True, **fields)
    pieces = [call for chunk in chunks if (call := chunk.choices[0].delta.function_call)]
    assert (pieces[0].name, "".join(piece.arguments for piece in pieces)) == ("clock", "{}")


def test_a_schema_that_no_grammar_holds_is_refused_only_where_a_valid_call_is_promised(engine):
    parameters = {"properties": {"city": {"type": "str"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    fields = {"messages": ASK, "tools": tools, "max_tokens": 1}
    engine.chat.completions.create(parallel_tool_calls=False, **fields)
    with pytest.raises(modelbay.RequestError, match=r"weather\.parameters\.properties\.city can"):
        engine.chat.completions.create(tool_choice="required", **fields)


def test_choosing_none_leaves_the_tools_out(engine):
    def prompt_tokens(**fields):
        return engine.chat.completions.create(
            messages=ASK, max_tokens=1, **fields
        ).usage.prompt_tokens

    assert (
        prompt_tokens(tools=TOOLS, tool_choice="none")
        == prompt_tokens()
        < prompt_tokens(tools=TOOLS)
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}},
        {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "tools": [{"name": "absent"}]}},
        {"tools": TOOLS * 2},
        {"tools": [{"type": "web_search"}]},
        {"tools": "weather"},
        {"tools": TOOLS, "regex": "a"},
    ],
)
def test_bad_tools_are_refused(engine, fields):
    with pytest.raises(modelbay.RequestError, match="tool"):
        engine.chat.completions.create(messages=ASK, **fields)
