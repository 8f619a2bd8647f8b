"""The converted folder: what it holds, and what may happen while it is written."""

import concurrent.futures
import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import formats
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

import modelbay
from modelbay.pipeline.weights import shards

IDS = tiny.random_ids(40)


def scores(model, **options):
    with modelbay.Engine(model, **options) as engine:
        return list(tiny.prompt_logprobs(engine, IDS))


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("quantization", ["q8", "q4f16_1", "q4_calibrated"])
def test_it_answers_as_its_checkpoint_after_a_move(command, tiny_llama, tmp_path, quantization):
    original = shutil.copytree(tiny_llama, tmp_path / "original")
    command("convert", original, "-q", quantization, "-o", tmp_path / "out")
    shutil.rmtree(original)
    moved = (tmp_path / "out").rename(tmp_path / "mön modèle")
    assert scores(moved) == scores(tiny_llama, quantization=quantization)
    assert str(tmp_path) not in (moved / "modelbay.json").read_text()


def test_the_two_halves_make_the_same_folder_in_either_order(
    command, converted, tiny_llama, tmp_path
):
    for order in (("convert_weight", "gen_config"), ("gen_config", "convert_weight")):
        for half in order:
            command(half, tiny_llama, "--quantization", "q4f16_1", "-o", tmp_path / order[0])
        assert contents(tmp_path / order[0]) == contents(converted)


@pytest.mark.parametrize("format", [*formats.CORE, *formats.PUBLISHED, *formats.UNUSUAL], ids=str)
def test_any_format_comes_back_as_it_was_written(tmp_path, monkeypatch, format):
    monkeypatch.setattr(shards, "SHARD_BYTES", 3000)
    monkeypatch.setattr(shards, "READ_VALUES", 2000)
    random, tensors = np.random.default_rng(0), {}
    for name in "abcdef":
        shape = random.integers(1, 60), random.integers(1, 400)
        order = random.permutation(shape[1]) if format.has_codes else None
        tensors[name] = formats.tensor(formats.stored(shape, format), order)
    entries = shards.write_shards(tmp_path, tensors, {n: [format] for n in tensors}, "Writing", 2)
    assert len({entry.file for entry in entries}) > 1
    for entry in entries:
        got, expected = entry.open(tmp_path).whole(), tensors[entry.name].whole()
        np.testing.assert_allclose(got, expected, rtol=0, atol=5e-7 * format.minimums)


def test_the_documented_format_is_enough_to_read_it(converted):
    name = "layers.1.mlp.down_proj.weight"
    entry = json.loads((converted / "modelbay.json").read_text())["parameters"][name]
    assert entry == {
        "file": "weights-00001.safetensors", "shape": [96, 160], "format": "int4", "group": 32,
    }  # fmt: skip
    arrays = load_file(converted / entry["file"])
    codes = np.stack([arrays[f"{name}.codes"] & 15, arrays[f"{name}.codes"] >> 4], -1)
    scales = arrays[f"{name}.scales"].repeat(32, axis=1)
    values = (codes.reshape(96, 160) - 8.0) * scales
    assert (np.abs(values - tiny.llama_tensors(tiny.LLAMA)[f"model.{name}"]) < scales * 0.52).all()


def test_saved_options_and_templates_apply(command, converted, tiny_llama, tmp_path):
    folder, template = shutil.copytree(converted, tmp_path / "model"), tmp_path / "mine.jinja"
    template.write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    flags = ("--context-window-size", 100, "--conv-template", template)
    command("gen_config", tiny_llama, "-q", "q4f16_1", *flags, "-o", folder)
    template.unlink()
    tiny.edit_json(folder / "mlc-chat-config.json", temperature=0)
    chat = [{"role": "user", "content": "Hi"}]
    with modelbay.Engine(folder / "mlc-chat-config.json") as engine:
        assert engine.tokenizer.apply_chat_template(chat, tokenize=False) == "[Hi]"
        with pytest.raises(modelbay.RequestError, match="holds 100"):
            engine.completions.create(prompt=[1] * 100)
        replies = [engine.completions.create(prompt="a", max_tokens=9) for _ in range(2)]
        assert replies[0].choices[0].text == replies[1].choices[0].text
    with modelbay.Engine(folder, context_window_size=200) as engine:
        assert engine.completions.create(prompt=[1] * 100, max_tokens=1).usage.prompt_tokens == 100


def test_nothing_is_overwritten_unasked(command, converted, tiny_llama, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "notes.txt").write_text("mine")
    other, ours = tiny.write_llama(tmp_path / "other", seed=1), tmp_path / "ours"
    shutil.copytree(converted, ours)
    for model, quantization, output, expected in [
        (tiny_llama, "q4f16_1", own, "holds other files, such as notes.txt"),
        (tiny_llama, "q8", ours, "this model in q4f16_1, not in q8"),
        (other, "q4f16_1", ours, "from another checkpoint"),
        (other, "q8", other, "the model's own folder"),
    ]:
        before = contents(output)
        assert expected in command("convert", model, "-q", quantization, "-o", output, status=1)
        assert contents(output) == before
    assert "a file has that name" in command("convert", other, "-o", own / "notes.txt", status=1)
    command("convert", other, "-q", "q8", "-o", ours, "--overwrite")
    assert scores(ours) == scores(other, quantization="q8")
    command("convert", other, "-q", "q8", "-o", own, "--overwrite")
    assert (own / "notes.txt").read_text() == "mine"


KILLED_AT = """
import os, sys
from modelbay.cli import main

left = int(sys.argv.pop(1))
def kill_at_a_change(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and "out" in str(arguments[0]).split(os.sep):
        if (left := left - 1) < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(kill_at_a_change)
main()
"""


@pytest.mark.parametrize("changes", [0, 1, 3, 8])
def test_a_killed_conversion_is_never_taken_for_whole(
    command, converted, tiny_llama, tmp_path, changes
):
    folder = shutil.copytree(converted, tmp_path / "out")
    arguments = ["convert", tiny_llama, "-q", "q4f16_1", "-o", folder]
    done = subprocess.run([sys.executable, "-c", KILLED_AT, str(changes), *arguments])
    assert done.returncode == -9
    if changes:
        assert "convert_weight" in command("run", folder, "Hi", status=1)
    else:
        assert scores(folder) == scores(converted)
    command(*arguments)
    assert contents(folder) == contents(converted)


def test_two_conversions_at_once_take_turns(converted, tiny_llama, tmp_path):
    arguments = ["convert", tiny_llama, "-q", "q4f16_1", "-o", tmp_path / "out"]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert [d.returncode for d in pool.map(lambda _: tiny.cli(*arguments), "ab")] == [0, 0]
    assert contents(tmp_path / "out") == contents(converted)


def test_a_full_disk_leaves_the_old_folder(command, converted, tiny_llama, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(converted, tmp_path / "out")
    monkeypatch.setattr(Path, "write_bytes", full)
    for output in (folder, tmp_path / "new"):
        said = command("convert", tiny_llama, "-q", "q8", "-o", output, "--overwrite", status=1)
        assert f"Cannot write {output}: No space left" in said
    assert contents(folder) == contents(converted)
    assert not (tmp_path / "new").exists()


def _entry(folder, **changes):
    manifest = json.loads((folder / "modelbay.json").read_text())
    manifest["parameters"]["lm_head.weight"] |= changes
    tiny.write_json(folder / "modelbay.json", manifest)


WEIGHTS = "weights-00001.safetensors"
DAMAGE = {
    "Upgrade modelbay": lambda f: tiny.edit_json(f / "modelbay.json", format_version=3),
    "is missing": lambda f: (f / WEIGHTS).unlink(),
    "cut off": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
    "a name like weights-": lambda f: _entry(f, file=f"../{WEIGHTS}"),
    "not what the manifest lists": lambda f: _entry(f, format="int8"),
    "such groups": lambda f: _entry(f, group=7),
    "converted with the plugin modelbay-llama": lambda f: tiny.edit_json(
        f / "config.json", num_hidden_layers=1
    ),
}


@pytest.mark.parametrize("expected", DAMAGE)
def test_damage_is_named(command, converted, tmp_path, expected):
    DAMAGE[expected](folder := shutil.copytree(converted, tmp_path / "model"))
    assert expected in command("run", folder, "Hi", status=1)


def test_another_quantization_than_the_folders_is_refused(command, converted):
    assert "holds q4f16_1, not q8" in command("run", converted, "Hi", "-q", "q8", status=1)


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [
        (["--device", "cuda"], 0, "--device has no effect"),
        (["--max-batch-size", 8], 0, "--max-batch-size has no effect"),
        (["--model-type", "llama", "--source-format", "huggingface-safetensor"], 0, "Wrote"),
        (["--model-type", "phi3"], 1, "config.json says llama"),
        (["--source-format", "awq"], 1, "are huggingface-safetensor"),
        (["--source", "/elsewhere/model.pt"], 1, "the folder that holds config.json"),
        (["--disaggregation", "true"], 1, "not supported"),
        (["--context-window-size", 9999], 1, "context is 1024"),
        (["--conv-template", "nonesuch"], 1, "chatml"),
    ],
)
def test_mlcs_flags_are_heeded_noted_or_refused(
    command, tiny_llama, tmp_path, flags, status, expected
):
    out = tmp_path / "out"
    assert expected in command("convert", tiny_llama, "-q", "q8", "-o", out, *flags, status=status)
    assert out.exists() == (status == 0)
