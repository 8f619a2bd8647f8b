"""`compile` and `--model-lib`, and each way in which a library can fail to fit."""

import io
import json
import shlex
import shutil
import sys
import tarfile

import pytest
import tiny

import modelbay
from modelbay import cache
from modelbay.target import ISAS, compile_target, describe, machine

GREEDY = ("--temperature", 0, "--max-tokens", 12)


@pytest.fixture(scope="module")
def library(command, converted, tmp_path_factory):
    path = tmp_path_factory.mktemp("libs") / "model.tar"
    command("compile", converted, "--device", "cpu", "-o", path)
    return path


def edited(library, path, change):
    with tarfile.open(library) as old, tarfile.open(path, "w") as new:
        for member in old:
            data = old.extractfile(member).read()
            if member.name == "library.json":
                data = json.dumps(change(json.loads(data))).encode()
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
    return path


@pytest.mark.parametrize("name", ["model.so", "model.tar"])
def test_a_library_needs_no_weights_and_runs_without_the_compiler(
    command, converted, tiny_llama, tmp_path, monkeypatch, name
):
    if name.endswith(".so") and not shutil.which("cc"):
        pytest.skip("There is no linker.")
    command("gen_config", tiny_llama, "-q", "q4f16_1", "-o", tmp_path / "config")
    path, overrides = tmp_path / "libs" / name, "context_window_size=64;max_batch_size=4"
    config = tmp_path / "config" / "mlc-chat-config.json"
    said = command("compile", config, "--opt", "O3", "--overrides", overrides, "-o", path)
    assert "--opt has no effect" in said
    with modelbay.Engine(converted) as engine:
        expected = engine.completions.create(prompt="Hi", temperature=0, max_tokens=12)

    monkeypatch.setenv("MODELBAY_HOME", str(tmp_path / "empty"))
    monkeypatch.setattr("modelbay.pipeline.library.compile.run_job", None)
    for model in (converted, tiny_llama):  # A checkpoint takes the library's quantization.
        with modelbay.Engine(model, model_lib=path, threads=2) as engine:
            reply = engine.completions.create(prompt="Hi", temperature=0, max_tokens=12)
            assert reply.choices[0].text == expected.choices[0].text
            with pytest.raises(modelbay.RequestError, match="holds 64"):
                engine.completions.create(prompt=[1] * 64)


def test_without_a_linker_it_offers_an_archive(command, converted, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    said = command("compile", converted, "-o", tmp_path / "model.so", status=1)
    assert "needs a linker" in said and str(tmp_path / "model.tar") in said
    command("compile", converted, "-o", tmp_path / "model.tar")


def test_another_quantization_is_named_and_the_advice_mends_it(
    command, library, tiny_llama, tmp_path
):
    command("convert", tiny_llama, "-q", "q4f32_1", "-o", weights := tmp_path / "the weights")
    own = shutil.copy(library, tmp_path)
    done = tiny.cli("chat", weights, "--model-lib", own, "--device", "cpu")
    lines = done.stderr.splitlines()
    assert (done.returncode, len(lines)) == (1, 3)
    assert "compiled for q4f16_1, but the weights are q4f32_1" in lines[0]
    command(*shlex.split(lines[-1])[1:])
    command("run", weights, "Hi", "--model-lib", own, *GREEDY)


def test_another_architecture_is_named(command, library, tmp_path):
    model = tiny.write_llama(tmp_path / "model", hidden_size=64, rope_theta=500)
    said = command("run", model, "Hi", "--model-lib", library, status=1)
    assert "its hidden_size is 96, but the model's is 64" in said
    assert "its rope.theta is 10000.0, but the model's is 500.0" in said
    assert f"modelbay compile {model} -q q4f16_1 -o {library}" in said


FOREIGN = next(isa for isa in ISAS.values() if isa.machine not in (None, machine()))


@pytest.mark.parametrize(
    ("changes", "theirs", "ours"),
    [
        ({"model_type": "phi3"}, "phi3", "llama"),
        ({"plugin": "modelbay-llama 0.0.7"}, "modelbay-llama 0.0.7", "modelbay-llama 0.1.0"),
        ({"runtime": "modelbay 0.0.1 (apache-tvm 0.22)"}, "apache-tvm 0.22", "apache-tvm 0.27"),
        ({"target": describe(FOREIGN)}, FOREIGN.machine, machine()),
        ({"target": describe(compile_target("metal"))}, "metal", "cpu"),
    ],
)
def test_each_other_mismatch_names_both_sides(
    command, converted, library, tmp_path, changes, theirs, ours
):
    path = edited(library, tmp_path / "other.tar", lambda about: about | changes)
    said = command("run", converted, "Hi", "--model-lib", path, "--device", "cpu", status=1)
    assert theirs in said and ours in said.lower() and "modelbay compile" in said
    assert len(said.splitlines()) == 3


def test_a_matrix_in_another_format_is_named(command, converted, library, tiny_llama, tmp_path):
    command("convert", tiny_llama, "-q", "q4f16_2", "-o", folder := tmp_path / "model")
    tiny.edit_json(folder / "modelbay.json", quantization="q4f16_1")
    said = command("run", folder, "Hi", "--model-lib", library, status=1)
    assert "reads embed_tokens.weight as int4, but the weights hold float16" in said


def test_what_is_no_library_is_refused_and_kept(command, converted, library, tmp_path):
    whole, path = library.read_bytes(), tmp_path / "model.so"
    flipped = whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]
    for data in (whole[: len(whole) // 2], flipped, b"", b"\x7fELF" + bytes(2000)):
        path.write_bytes(data)
        assert "damaged" in command("run", converted, "Hi", "--model-lib", path, status=1)
    assert "Choose another name" in command("compile", converted, "-o", path, status=1)
    assert path.read_bytes() == data
    assert "No such file" in command("run", converted, "Hi", "--model-lib", "absent.so", status=1)


@pytest.mark.parametrize("member", ["library.json", "notes.txt"])
def test_compile_replaces_only_its_own_archive(command, converted, library, tmp_path, member):
    """Another program's archive with a library.json, and ours with a file that the user added."""
    path, data = tmp_path / "mine.tar", b'{"name": "a PlatformIO library"}'
    if member == "notes.txt":
        shutil.copy(library, path)
    with tarfile.open(path, "a") as tar:
        (info := tarfile.TarInfo(member)).size = len(data)
        tar.addfile(info, io.BytesIO(data))
    before = path.read_bytes()
    assert "Choose another name" in command("compile", converted, "-o", path, status=1)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["model.so", "model.tar"])
def test_a_library_holds_no_local_path(command, converted, tmp_path, name):
    if name.endswith(".so") and not shutil.which("cc"):
        pytest.skip("There is no linker.")
    folder = shutil.copytree(converted, tmp_path / "model")
    tiny.edit_json(folder / "config.json", _name_or_path="/trainer/run-7")
    command("compile", folder, "-o", tmp_path / name)
    for path in ("/trainer", tmp_path, cache.home(), modelbay.__path__[0], sys.prefix):
        assert str(path).encode() not in (tmp_path / name).read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-o", "model.wasm"], "Write -o model.tar"),
        (["-o", "m.tar", "--system-lib-prefix", "mine_"], "not supported"),
        (["-o", "m.tar", "--overrides", "layers=3"], "cannot override layers"),
        (["-o", "m.tar", "--overrides", "prefill_chunk_size=many"], "prefill_chunk_size"),
        (["-o", "m.tar", "--overrides", "pipeline_parallel_stages=9"], "Choose at most"),
        (["-o", "m.tar", "-q", "q8"], "holds q4f16_1, not q8"),
    ],
)
def test_compile_refuses_what_would_differ(
    command, converted, tmp_path, monkeypatch, flags, expected
):
    monkeypatch.chdir(tmp_path)
    assert expected in command("compile", converted, *flags, status=1)
    assert not list(tmp_path.iterdir())
