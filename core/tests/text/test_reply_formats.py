"""What the parser reads from an assistant's turn is that turn, however it is cut into tokens."""

import itertools
import json
import random

import pytest
from reply_templates import END, TEMPLATES, tokenizer_with

import modelbay
from modelbay.plugin import Channels, Thinking, ToolSyntax
from modelbay.text.reply.events import merged
from modelbay.text.reply.format import ReplyFormat
from modelbay.text.reply.inference import with_thinking
from modelbay.text.reply.output import HELD_ARGUMENTS
from modelbay.text.reply.parser import ReplyParser
from modelbay.text.reply.scanner import Scanner
from modelbay.text.reply.writing import write_calls
from modelbay.text.variables import template_variables

PROPERTIES = {
    "text": {"type": "string"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]},
    "count": {"type": "integer"},
    "share": {"type": ["number", "null"]},
    "sure": {"type": "boolean"},
    "tags": {"type": "array"},
    "where": {"oneOf": [{"type": "object"}, {"type": "null"}]},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"code": {"type": "string"}}}
SCHEMAS = {"note": SCHEMA, "note_down": SCHEMA, "clock": {}}
WORDS = [
    "007",
    "true",
    "a < b",
    "<",
    "é😀",
    "{IT}",
    '"x"',
    "it's",
    "\\d",
    "[1]",
    ", ",
    "\n",
    "  ",
    "</",
]
ASK = {"role": "user", "content": "Go"}
XML = ToolSyntax(
    form="tags",
    start="<tool_call>\n<function=",
    after_name=">",
    before_key="\n<parameter=",
    before_value=">\n",
    after_value="\n</parameter>",
    end="\n</function>\n</tool_call>",
)


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return modelbay.load_tokenizer(tiny_llama)


def words(chance, most=6):
    return "".join(chance.choices(WORDS, k=chance.randint(0, chance.choice([most, 10 * most]))))


def random_call(chance):
    values = {
        "text": words(chance),
        "maybe": chance.choice([None, "4", words(chance) + "."]),
        "count": chance.randint(-9, 2**64),
        "share": chance.choice([None, 0.25, -1e-9]),
        "sure": chance.random() < 0.5,
        "tags": [words(chance), 1, [None, False], {}][: chance.randint(0, 4)],
        "where": {"x": {"y": words(chance)}, "z": []},
    }
    name = chance.choice(list(SCHEMAS))
    keys = chance.sample(list(values), 0 if name == "clock" else chance.randint(0, 4))
    return name, {key: values[key] for key in keys}


def events_of(format, pieces, **options):
    parser = ReplyParser(format, SCHEMAS, **options)
    return [e for piece in pieces for e in parser.feed(piece)] + parser.feed("", final=True)


def read(format, text, **options):
    """The thinking, the text and the calls. They must be the same for any cuts."""
    chance, whole = random.Random(text), merged(events_of(format, [text], **options))
    cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randint(1, 20)))
    for pieces in (text, [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]):
        assert merged(events_of(format, pieces, **options)) == whole
    thinking, said = ("".join(e.text for e in whole if e.kind == k) for k in ("thinking", "text"))
    calls = [(a.text, b.text) for a, b in itertools.pairwise(whole) if a.kind == "call"]
    return thinking, said, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_rendered_turn_is_read_back(plain, name):
    tokenizer, chance = tokenizer_with(name, plain), random.Random(name)
    habits = tokenizer._traits
    format = habits.format(calls=True)
    assert habits.lists_tools
    assert habits.writes_calls
    for _ in range(40):
        most = 1 if format.calls.separator is None else 3
        calls = [random_call(chance) for _ in range(chance.randint(0, most))]
        text = chance.choice(["", f"So{words(chance)}."]) if most > 1 or not calls else ""
        turn = {"role": "assistant", "content": text}
        if calls:
            functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
            turn["tool_calls"] = [{"id": "123456789", "function": each} for each in functions]
        thinking = ""
        if habits.thinking_field and chance.random() < 0.7:
            # It may draft a call, too.
            draft = write_calls(format.calls, [random_call(chance)]) if not format.channels else ""
            thinking = f"Hm{words(chance)}{draft}."
            turn = with_thinking(turn, thinking, habits.thinking_field)
        with template_variables({"add_generation_prompt": False}):
            before, after = (tokenizer._render(chat, None)[0] for chat in ([ASK], [ASK, turn]))
        reply = after.removeprefix(before).removeprefix("<|im_start|>assistant\n")
        reply = reply.removeprefix("<|start|>assistant").removesuffix(END)
        assert read(format, reply) == (thinking, text, calls), reply


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"channels"}))
def test_what_the_core_writes_is_read_back_and_what_is_no_call_stays_text(plain, name):
    format = tokenizer_with(name, plain)._traits.format(calls=True)
    chance = random.Random(0)
    for _ in range(10):
        calls = [random_call(chance), random_call(chance)]
        assert read(format, write_calls(format.calls, calls)) == ("", "", calls)
    cut_off = write_calls(format.calls, [("note", {"text": "A@"})]).split("@")[0]
    unknown = write_calls(format.calls, [("other", {})])
    for text in (
        " Plain. ",
        "note it\n",
        '{"a": 1}',
        "[1]",
        "a <tool",
        "a <think>b",
        cut_off,
        unknown,
    ):
        assert read(format, text) == ("", text, [])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"count": 1}, "name": "note"}', {"count": 1}),
        ('{"name": "note", "arguments": "{\\"count\\": 1}"}', {"count": 1}),
        ("{'name': 'note', 'parameters': {'sure': True,}}", {"sure": True}),
        ('{"name": "note", "arguments": {"text": "a\n\\d\\ud83d\\ude00"}}', {"text": "a\n\\d😀"}),
        ('[{"name": "note"}]', {}),
        ('{"name": "note", "arguments": {"text": "</tool_call>"}}', {"text": "</tool_call>"}),
    ],
)
def test_json_as_models_write_it(body, arguments):
    for end in ("\n</tool_call>", ""):
        text = f"If a <tool_call> helps:\n<tool_call>{body}{end}"
        assert read(ReplyFormat(), text) == ("", "If a <tool_call> helps:", [("note", arguments)])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "\n  a\n", "\n  a\n"),
        ("text", '"quoted"', '"quoted"'),
        ("text", "a\n</parameter> b", "a\n</parameter> b"),
        ("maybe", "None", None),
        ("maybe", "true", "true"),
        ("sure", "True", True),
        ("count", "many", "many"),
        ("where", "{'a': None}", {"a": None}),
        ("undeclared", "[1]", [1]),
        ("undeclared", "007", "007"),
    ],
)
def test_an_unquoted_value_is_typed_by_its_schema(key, written, value):
    call = f"<function=note>\n<parameter={key}>\n{written}\n</parameter>\n</function>\n</tool_call>"
    for text in (f"<tool_call>\n{call}", call):
        assert read(ReplyFormat(calls=XML), text) == ("", "", [("note", {key: value})])


def test_python_is_parsed_and_never_run():
    format = ReplyFormat(calls=ToolSyntax(form="python", start="<call>", end=""))
    assert read(format, "<call>[note(text='it's', tags=(1, 2))]")[2] == [
        ("note", {"text": "it's", "tags": [1, 2]})
    ]
    for text in ("<call>[note(text=open('x').read())]", "<call>[note(count=1 + 1)]", "<call>[]"):
        assert read(format, text) == ("", text, [])


@pytest.mark.parametrize("syntax", [ToolSyntax(), XML])
def test_long_arguments_are_passed_on_as_they_come(syntax):
    text = write_calls(syntax, [("note", {"text": "x" * 2 * HELD_ARGUMENTS + "@"})]).split("@")[0]
    parser = ReplyParser(ReplyFormat(calls=syntax), SCHEMAS)
    name, arguments = merged(event for piece in text for event in parser.feed(piece))
    assert (name.text, arguments.text) == ("note", '{"text": "' + "x" * 2 * HELD_ARGUMENTS)
    assert parser.feed("y") == [("arguments", "y")]
    assert parser.feed("", final=True) == []
    assert not parser.called


def test_thinking_where_the_prompt_opens_it_and_where_it_comes_late():
    format = ReplyFormat(thinking=Thinking())
    assert read(format, "a\n</think>\n\n  b", place="thinking") == ("a", "  b", [])
    assert read(format, "<think>\na</think>b", place="thinking") == ("a", "b", [])
    assert read(format, "a </thi", place="thinking") == ("a </thi", "", [])
    late = "a<think>b</think>c</think>"
    assert read(format, late) == ("", late, [])
    assert read(format, late, controls=["<think>", "</think>"]) == ("b", "ac", [])


def test_channels_name_the_recipient_on_either_side():
    format = ReplyFormat.of_channels(Channels())
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    for header in (
        " to=functions.clock<|channel|>commentary json",
        "<|channel|>commentary to=functions.clock<|constrain|>json",
    ):
        assert read(format, f"{preamble}{header}<|message|>{{}}") == ("", "Wait.", [("clock", {})])
    assert read(format, "<|channel|>commentary to=python<|message|>1 + 1") == ("", "1 + 1", [])
    assert read(format, "No header.") == ("", "No header.", [])


def test_a_template_counts_for_more_than_the_plugin(plain):
    stated = ToolSyntax(start="<|action|>", end="")
    assert tokenizer_with("xml", plain, tool_syntax=stated)._traits.format(calls=True).calls == XML
    silent = tokenizer_with("{{ messages[0].content }}", plain, tool_syntax=stated)
    assert silent._traits.format(calls=True).calls == stated
    assert not silent.thinks


@pytest.mark.parametrize("syntax", [ToolSyntax(), XML, ToolSyntax(form="python")])
@pytest.mark.parametrize("filler", ['a\\"{', " ", "\n</parameter> ", "<tool_call>", "' "])
def test_no_text_is_kept_to_be_read_again(monkeypatch, syntax, filler):
    kept, add = [], Scanner.add

    def counting(scanner, text, final):
        add(scanner, text, final)
        kept.append(len(scanner._text))

    monkeypatch.setattr(Scanner, "add", counting)
    text = filler * 300 + write_calls(syntax, [("note", {"text": filler * 300})])
    events_of(ReplyFormat(calls=syntax, thinking=Thinking()), text)
    assert max(kept) < 32
