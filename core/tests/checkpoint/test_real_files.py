"""Files and folders as people have them give what the clean ones give."""

import json
import os
import shutil
from pathlib import Path

import pytest
import quantizers
import tiny

import modelbay
from modelbay.pipeline.source import Source

EXAMPLES = sorted(Path(__file__).parents[3].glob("plugins/*/src/*/examples/*/config.json"))
CHAT = [{"role": "user", "content": "Hé\r\nthere"}]


def as_strings(value):
    if isinstance(value, dict):
        return {key: as_strings(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(as_strings, value)]
    return str(value) if isinstance(value, int | float) else value


def text_side(folder):
    tokenizer = modelbay.load_tokenizer(folder)
    return Source.open(folder).config, tokenizer.apply_chat_template(CHAT), tokenizer.stop_token_ids


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.parent.name)
def test_every_family_reads_numbers_and_flags_that_are_strings(tmp_path, file):
    folder = shutil.copytree(file.parent, tmp_path / "model")
    tiny.write_json(folder / "config.json", as_strings(json.loads(file.read_text())))
    assert Source.open(folder).config == Source.open(file).config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("write", ["gptq", "mlc"])
def test_every_text_file_as_an_editor_saves_it(tmp_path, write, encoding):
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    folder, plain = (
        quantizers.write_mlc_llama(tmp_path, temperature=0.5)
        if write == "mlc"
        else quantizers.write_pair(tmp_path, quantizers.gptq, declared)
    )
    tiny.write_json(folder / "added_tokens.json", {"<new>": 259})
    expected = text_side(folder)
    for file in folder.glob("*.json"):
        values = json.loads(file.read_text())
        text = json.dumps(values if file.name == "tokenizer.json" else as_strings(values), indent=1)
        mark = "\ufeff" if encoding.endswith("be") else ""
        file.write_text(mark + text, encoding, newline="\r\n")
    assert text_side(folder) == expected
    assert quantizers.assert_same_weights(folder, plain) == {"int4"}


def test_a_vocabulary_with_merges_as_an_editor_saves_it(tmp_path):
    folder = tiny.write_llama(tmp_path)
    names = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"] | {"at": 256}
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(names, ensure_ascii=False), "utf-16")
    (folder / "merges.txt").write_text("#version: 0.2\na t\n", "utf-8-sig", newline="\r\n")
    # Neither the folder's code nor a path that it names may be used.
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (tmp_path / "outside.txt").write_text("#version: 0.2\n")
    settings = {"tokenizer_class": "GPT2Tokenizer", "auto_map": {"AutoTokenizer": ["own.A"] * 2}}
    outside = dict.fromkeys(("merges", "merges_file"), str(tmp_path / "outside.txt"))
    tiny.write_json(folder / "tokenizer_config.json", settings | outside)
    assert modelbay.load_tokenizer(folder).encode("cat") == [ord("c"), 256]
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_that_would_be_a_guess_is_named(tmp_path, encoding):
    folder = tiny.write_llama(tmp_path)
    (folder / "chat_template.jinja").write_text("“Réponds”", encoding)
    with pytest.raises(modelbay.CheckpointError, match=r"chat_template\.jinja is not UTF-8 text"):
        modelbay.load_tokenizer(folder)


@pytest.mark.parametrize("name", ["my models/模型 é [1]", os.fsdecode(b"caf\xe9")])
def test_a_read_only_snapshot_of_links(tiny_llama, tmp_path, engine, name):
    blobs, snapshot = tmp_path / name / "blobs", tmp_path / name / "snapshots" / "abc"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    for number, file in enumerate(tiny_llama.iterdir()):
        shutil.copyfile(file, blobs / str(number)).chmod(0o444)
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    snapshot.chmod(0o555)
    before, ids = sorted(tmp_path.rglob("*")), tiny.random_ids(9)
    with modelbay.Engine(snapshot / "config.json", quantization="q8") as linked:
        assert list(tiny.prompt_logprobs(linked, ids)) == list(tiny.prompt_logprobs(engine, ids))
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors"])
def test_a_snapshot_that_was_copied_without_its_blobs(tmp_path, name):
    folder = tiny.write_llama(tmp_path)
    (folder / name).unlink()
    (folder / name).symlink_to("../../blobs/0")
    with pytest.raises(
        modelbay.CheckpointError, match=f"{name} is a link to ../../blobs/0.*cp -rL"
    ):
        modelbay.Engine(folder, quantization="q8")
