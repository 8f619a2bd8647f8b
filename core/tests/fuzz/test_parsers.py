"""Seeded nonsense for the parsers of flags, libraries and replies. Each must answer or explain."""

import contextlib
import io
import itertools
import json
import tarfile

import attrs
import pytest
from click.testing import CliRunner
from nonsense import damaged_bytes

from modelbay import ModelbayError
from modelbay.cli import main
from modelbay.cli.options import as_number, parse_assignments
from modelbay.engine import mlc_names
from modelbay.loading.options import Options
from modelbay.loading.saved import with_saved_options
from modelbay.pipeline.library.compatibility import check_compatible
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.plugin import Channels, Thinking, ToolSyntax
from modelbay.target import choose_isa
from modelbay.text.reply.call_inference import ARGUMENTS, NAME, infer_syntax
from modelbay.text.reply.events import merged
from modelbay.text.reply.format import ReplyFormat
from modelbay.text.reply.parser import ReplyParser
from modelbay.text.reply.writing import write_calls

ROUNDS = 1500
TEXTS = ["", "0", "-1", "1", "3", "2.0", "1e999", "nan", "-inf", "9" * 5000, "٣", "true", "\0", "="]
VALUES = [None, True, -1, 0, 1.5, 1e308, 10**30, "", "x", [], [[]], ["x"], [1], {}, {"x": []}]


def test_overrides(fuzz):
    names = [*Options.__annotations__, "sliding_window_size", "opt", "model", "self", " "]
    read = []

    def case(chance):
        pairs = (f"{chance.choice(names)}={chance.choice(TEXTS)}" for _ in range(2))
        text = chance.choice([";", ";;", " ; ", ","]).join(pairs)
        try:
            given = {name: as_number(value) for name, value in parse_assignments(text).items()}
        except ValueError as error:
            assert "name=value" in str(error)
            return
        with contextlib.suppress(ModelbayError):
            options = Options.read(mlc_names.engine_options(given))
            assert 0 < options.gpu_memory_utilization <= 1 <= options.prefill_chunk_size
            read.append(True)

    fuzz(case, ROUNDS)
    assert read


@pytest.mark.parametrize("command", ["run", "chat", "bench", "compile"])
@pytest.mark.parametrize("text", ["model=x", "self=1", "model_lib=\0", "prefill_chunk_size=nan"])
def test_overrides_that_once_were_taken_for_bugs(tiny_llama, tmp_path, command, text):
    more = {"run": ["Hi"], "compile": ["-o", str(tmp_path / "model.tar")]}.get(command, [])
    done = CliRunner().invoke(main, [command, str(tiny_llama), *more, "--overrides", text])
    assert done.exit_code in (1, 2) and "bug in modelbay" not in done.output, done.output


def places(value):
    for key in list(value) if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


def test_a_librarys_description(fuzz, tiny_llama, tmp_path):
    path, source = tmp_path / "model.tar", Source.open(tiny_llama)
    flags = ["-q", "q8", "--device", "cpu", "--overrides", "context_window_size=64"]
    assert not CliRunner().invoke(main, ["compile", source.name, *flags, "-o", path]).exit_code
    with tarfile.open(path) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    scheme, refused = choose_scheme(source, "q8"), []

    def case(chance):
        about = json.loads(files["library.json"])
        holder, key = chance.choice(list(places(about)))
        holder[key] = chance.choice(VALUES)
        with tarfile.open(path, "w") as tar:
            for name, data in (files | {"library.json": json.dumps(about).encode()}).items():
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
        try:
            with_saved_options(source, Package.read(path), {})
            check_compatible(Package.read(path), source, scheme, choose_isa())
        except ModelbayError:
            refused.append(True)

    fuzz(case, ROUNDS // 5)
    assert len(refused) > ROUNDS // 10


FORMS = ("object", "array", "line", "tags", "python", "braces")
FORMATS = {
    **{form: ReplyFormat(calls=ToolSyntax(form=form)) for form in FORMS},
    "channels": ReplyFormat.of_channels(Channels()),
}
SCHEMAS = {
    "f": {"properties": {"x": {"type": ["string", "null"]}, "y": {"$ref": "#/properties/y"}}}
}


def events_of(format, pieces):
    parser = ReplyParser(format, SCHEMAS)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return merged(events + parser.feed("", final=True)), parser.called


def written(format, calls):
    text, channels = write_calls(format.calls, calls), format.channels
    return channels.channel + text if channels else text


@pytest.mark.parametrize("name", FORMATS)
def test_tool_calls_always_have_an_object_of_strict_json(fuzz, name):
    format, found = FORMATS[name], []
    atoms = [*TEXTS, "NaN", '"\\ud800"', '"a"', "[" * 2000, "[[]]", "{}", "null", "}", "1e999"]

    def case(chance):
        value = "".join(chance.choices([*atoms, format.calls.end], k=chance.randint(1, 2)))
        value = value.encode(errors="replace").decode()  # Tokens decode to whole characters.
        text = written(format, [("f", {chance.choice("xyz"): 8642})]).replace("8642", value)
        events, called = events_of(format, [text])
        assert events
        if events[0].kind == "text" and not format.channels:
            assert events == [("text", text)]
        for kind, arguments in events if called else ():
            if kind == "arguments":
                assert isinstance(json.loads(arguments.encode(), parse_constant=pytest.fail), dict)
                found.append(True)

    fuzz(case, ROUNDS // 2)
    assert found


@pytest.mark.parametrize("name", FORMATS)
def test_a_damaged_reply_is_parsed_alike_however_it_is_cut(fuzz, name):
    framings = [{}, {"start": "", "end": ""}, {"start": "[CALL] ", "end": "", "quote": "<|q|>"}]
    framings.append({"opening": "<calls>", "closing": "</calls>", "after_name": "[ID]{id}[ARGS]"})

    def case(chance):
        format = FORMATS[name]
        if not format.channels:
            syntax = attrs.evolve(format.calls, **chance.choice(framings))
            format = ReplyFormat(calls=syntax, thinking=Thinking())
        values = [
            "}",
            '"',
            "\\",
            "' ",
            [1],
            {"a": None},
            format.calls.end,
            "</arg_value>",
            "é" * 200,
        ]
        calls = [("f", {key: chance.choice(values) for key in "xy"})] * 2
        thought = f"{format.thinking.start} Hm {format.thinking.end}\n"
        data = (chance.choice(["", "So ", "\n", thought]) + written(format, calls)).encode()
        for _ in range(chance.randrange(3)):
            data = damaged_bytes(data, chance) or b" "
        text = data.decode(errors="replace")
        cuts = [0, *sorted(chance.choices(range(len(text)), k=chance.randint(1, 30))), len(text)]
        pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
        assert events_of(format, pieces) == events_of(format, [text]), repr(text)

    fuzz(case, ROUNDS // 3)


def test_any_template_gives_a_syntax_or_none(fuzz):
    found = []

    def case(chance):
        syntax = ToolSyntax(form=chance.choice(FORMS))
        texts = [write_calls(syntax, [(NAME, ARGUMENTS)] * count).encode() for count in (1, 2)]
        if chance.random() < 0.8:
            texts = [
                damaged_bytes(text, chance) if chance.random() < 0.7 else text for text in texts
            ]
        found.append(infer_syntax(*(text.decode(errors="replace") for text in texts)))

    fuzz(case, ROUNDS // 2)
    assert any(found)
