import contextlib
import json
import random
import time

import attrs
import numpy as np
import pytest
import tiny

import modelbay
from modelbay.engine.api.tools.describe import fit_to_template
from modelbay.engine.api.tools.offer import Offer
from modelbay.engine.api.tools.parser import CallParser
from modelbay.engine.api.tools.syntax import call_grammar, marker_tokens, write_calls
from modelbay.fields import Fields
from modelbay.plugin import ToolSyntax

SYNTAXES = {
    "hermes": ToolSyntax(),
    "bare": ToolSyntax(start="", end="", arguments_key="parameters", separator=None),
    "array": ToolSyntax(start="<|im_start|> ", end="", form="array"),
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


@pytest.fixture(params=SYNTAXES)
def syntax(request, engine, monkeypatch):
    conversation = attrs.evolve(engine.tokenizer._conversation, tool_syntax=SYNTAXES[request.param])
    monkeypatch.setattr(engine.tokenizer, "_conversation", conversation)
    return conversation.tool_syntax


def parse(syntax, pieces):
    parser, content, calls = CallParser(syntax, ["weather", "clock"]), "", []
    for text, final in [*((piece, False) for piece in pieces), ("", True)]:
        more, found = parser.feed(text, final)
        content, calls = content + more, calls + [(name, json.loads(a)) for name, a in found]
    return content, calls


def test_written_calls_are_read_back(syntax):
    calls = [("weather", {"unit": "}] </tool_call> é"}), ("clock", {})]
    text = write_calls(syntax, calls)
    assert parse(syntax, [text]) == parse(syntax, text) == ("", calls)
    if syntax.start:
        assert parse(syntax, "Let me look.\n" + text) == ("Let me look.", calls)


def test_what_is_no_call_stays_content(syntax):
    cut_off = write_calls(syntax, [("weather", {"unit": "C"})]).split("C")[0]
    unknown = write_calls(syntax, [("other", {})])
    for text in (
        "Plain text. ",
        "weather is fine\n",
        '{"a": 1}',
        "[1, 2]",
        "a <tool",
        cut_off,
        unknown,
    ):
        assert parse(syntax, text) == (text, [])


def test_the_cutting_of_the_text_changes_nothing(syntax):
    chance = random.Random(0)
    call = write_calls(syntax, [("clock", {})])
    atoms = [
        call,
        call[:-3],
        syntax.start,
        syntax.end,
        " ",
        "\n",
        "x",
        "{",
        "}",
        "clock",
        ";",
        "[]",
    ]
    for _ in range(300):
        text = "".join(chance.choices(atoms, k=chance.randint(1, 6)))
        assert parse(syntax, text) == parse(syntax, [text]), text


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_required_call_is_well_formed_from_any_model(engine, syntax, choice):
    fields = {
        "messages": ASK,
        "tools": TOOLS,
        "tool_choice": choice,
        "n": 6,
        "seed": 1,
        "temperature": 1,
    }
    fields["logit_bias"] = {tiny.END: 3}
    whole = engine.chat.completions.create(**fields).choices
    chunks = [chunk.choices[0] for chunk in engine.chat.completions.create(stream=True, **fields)]
    valid = [("weather", '{"unit": "C"}'), ("weather", '{"unit": "F"}')]
    valid += [("clock", "{}")] if choice == "required" else []
    for each in whole:
        calls = each.message.tool_calls
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        assert all((call.function.name, call.function.arguments) in valid for call in calls)
        streamed = [
            c for chunk in chunks if chunk.index == each.index for c in chunk.delta.tool_calls or ()
        ]
        assert [(c.index, c.function) for c in streamed] == [(c.index, c.function) for c in calls]


def test_a_strict_tool_allows_text_and_right_calls_only(engine, syntax):
    offer = Offer.read(Fields({"tools": TOOLS}))
    tokens = marker_tokens(syntax, engine.tokenizer._vocabulary)
    constraint = engine._model.constraint(call_grammar(offer, syntax, tokens, None))

    def accepts(text):
        with contextlib.closing(constraint.new_reply()) as reply:
            for token in [*engine.tokenizer.encode(text), tiny.END]:
                reply.mask(logits := np.zeros(tiny.LLAMA["vocab_size"]))
                if logits[token]:
                    return False
                reply.consume(token, jump=False)
                while reply.poll() is None:
                    time.sleep(0.001)
                if reply.complete:
                    return True

    assert accepts("It is {warm}.")
    assert accepts(write_calls(syntax, [("weather", {"unit": "C"})]))
    assert not accepts(write_calls(syntax, [("weather", {"unit": "K"})]))
    if syntax is SYNTAXES["bare"]:  # The parser would read these as calls.
        assert not accepts('{"type": "function", "name": "weather", "parameters": {}}')
        assert not accepts(' [{"name": "weather"}]')


def test_a_template_without_tools_gets_them_in_the_messages(engine):
    call = {"id": "1", "function": {"name": "clock", "arguments": {}}}
    results = [{"role": "tool", "content": text} for text in ("noon", "dry")]
    chat = [*ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, *results]
    assert len(fit_to_template(engine.tokenizer, chat + ASK, None)[0]) == 3  # Roles alternate.
    messages, tools = fit_to_template(engine.tokenizer, chat, TOOLS)
    assert tools is None
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]
    assert json.dumps(TOOLS[0]) in messages[0]["content"]
    assert messages[2]["content"] == '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert messages[3]["content"] == (
        "<tool_response>\nnoon\n</tool_response>\n<tool_response>\ndry\n</tool_response>"
    )


def with_template(tiny_llama, tmp_path, call):
    """A tokenizer whose template shows tools, and writes each call as given."""
    template = (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %};{% endfor %}[assistant]"
    )
    (tmp_path / "template").write_text(template)
    return modelbay.load_tokenizer(tiny_llama, conv_template=str(tmp_path / "template"))


def test_a_template_gets_the_tools_only_if_its_calls_can_be_read(tiny_llama, tmp_path):
    hermes = with_template(tiny_llama, tmp_path, "<tool_call>{{ c.function | tojson }}</tool_call>")
    assert fit_to_template(hermes, ASK, TOOLS) == (ASK, TOOLS)
    other = with_template(tiny_llama, tmp_path, "<tool_call><function={{ c.function.name }}>")
    messages, tools = fit_to_template(other, ASK, TOOLS)
    assert (tools, "<tools>" in messages[0]["content"]) == (None, True)


def test_several_calls_become_turns_where_a_turn_holds_one(tiny_llama, tmp_path):
    tokenizer = with_template(tiny_llama, tmp_path, "{{ c.function | tojson }}")
    tokenizer._conversation = attrs.evolve(tokenizer._conversation, tool_syntax=SYNTAXES["bare"])
    calls = [{"id": id, "function": {"name": "clock", "arguments": {}}} for id in "ab"]
    results = [{"role": "tool", "content": id, "tool_call_id": id} for id in "ba"]
    asked = {"role": "assistant", "content": "", "tool_calls": calls}
    first, second = (asked | {"tool_calls": [call]} for call in calls)
    messages, _ = fit_to_template(tokenizer, [*ASK, asked, *results], TOOLS)
    assert messages == [*ASK, first, results[1], second, results[0]]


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
        {"tools": TOOLS * 2},
        {"tools": [{"type": "web_search"}]},
        {"tools": "weather"},
        {"tools": TOOLS, "regex": "a"},
    ],
)
def test_bad_tools_are_refused(engine, fields):
    with pytest.raises(modelbay.RequestError, match="tool"):
        engine.chat.completions.create(messages=ASK, **fields)


@pytest.mark.parametrize("filler", ['a\\"{', " "])
def test_a_long_call_is_not_read_again_for_each_piece(monkeypatch, filler):
    arguments = '{"text": "' + filler * 5000 + '"}'
    text = f'{" " * 5000}<tool_call>\n{{"name": "note", "arguments": {arguments}}}\n</tool_call>'
    parser, read = CallParser(ToolSyntax(), ["note"]), []
    monkeypatch.setattr(
        parser,
        "_read",
        lambda final: read.append(len(parser._held)) or CallParser._read(parser, final),
    )
    results = [parser.feed(text[at : at + 3]) for at in range(0, len(text), 3)]
    assert [call for _, calls in results for call in calls] == [("note", arguments)]
    assert sum(read) < 10 * len(text)
