"""Seeded nonsense for the parsers of flags, libraries and replies. Each must answer or explain."""

import contextlib
import io
import itertools
import json
import tarfile

import pytest
from click.testing import CliRunner
from nonsense import damaged_bytes

from modelbay import ModelbayError
from modelbay.cli import main
from modelbay.cli.options import as_number, parse_assignments
from modelbay.engine import mlc_names
from modelbay.engine.api.tools.parser import CallParser
from modelbay.engine.api.tools.syntax import write_calls
from modelbay.loading.options import Options
from modelbay.loading.saved import with_saved_options
from modelbay.pipeline.library.compatibility import check_compatible
from modelbay.pipeline.library.package import Package
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.plugin import ToolSyntax
from modelbay.target import choose_isa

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


@pytest.mark.parametrize("form", ["object", "array", "line"])
def test_tool_calls_always_have_an_object_of_strict_json(fuzz, form):
    syntax, found = ToolSyntax(form=form), []
    atoms = [*TEXTS, "NaN", '"\\ud800"', '"a"', "[" * 2000, "[[]]", "{}", "null", syntax.end, "}"]

    def case(chance):
        arguments = '{"x": ' + "".join(chance.choices(atoms, k=chance.randint(1, 2))) + "}"
        body = f"f\n{arguments}" if form == "line" else f'{{"name": "f", "arguments": {arguments}}}'
        text = syntax.start + (f"[{body}]" if form == "array" else body) + syntax.end
        content, calls = CallParser(syntax, ["f"]).feed(text, final=True)
        assert calls or content == text
        for _, written in calls:
            assert list(json.loads(written.encode(), parse_constant=pytest.fail)) == ["x"]
            found.append(True)

    fuzz(case, ROUNDS)
    assert found


@pytest.mark.parametrize("form", ["object", "array", "line"])
def test_a_damaged_reply_is_parsed_alike_however_it_is_cut(fuzz, form):
    def case(chance):
        marks = chance.choice([{}, {"start": "", "end": ""}, {"start": "[CALL] ", "end": ""}])
        syntax = ToolSyntax(form=form, **marks)
        calls = [("f", {"x": chance.choice(["}", '"', "\\", [1], syntax.end])})] * 2
        data = (chance.choice(["", "So ", "\n"]) + write_calls(syntax, calls)).encode()
        for _ in range(chance.randrange(3)):
            data = damaged_bytes(data, chance) or b" "
        text = data.decode(errors="replace")
        cuts = [0, *sorted(chance.choices(range(len(text)), k=chance.randint(1, 30))), len(text)]
        parser = CallParser(syntax, ["f"])
        parts = [parser.feed(text[start:stop]) for start, stop in itertools.pairwise(cuts)]
        parts.append(parser.feed("", final=True))
        in_pieces = "".join(part[0] for part in parts), [c for part in parts for c in part[1]]
        assert in_pieces == CallParser(syntax, ["f"]).feed(text, final=True), repr(text)

    fuzz(case, ROUNDS // 3)
