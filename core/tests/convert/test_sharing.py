"""A converted folder may be given to anyone, so nothing private gets into it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny

import modelbay
from modelbay.pipeline import shareable
from modelbay.pipeline.source import Source

Q, SECRET = ("-q", "q4f16_1"), "only-mine"
PLUGINS = Path(__file__).parents[3] / "plugins"


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize(
    "name", ["vocab.txt", "config.json", "tokenizer.json", "model.safetensors", "1_Pooling"]
)
def test_a_link_out_of_the_folder_is_not_copied(command, model, tmp_path, name):
    (model / "vocab.txt").write_text(SECRET)
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text("{}")
    (model / name).rename(tmp_path / "private")
    (model / "harmless").symlink_to("../private")
    (model / name).symlink_to("harmless")
    said = command("convert", model, *Q, "-o", tmp_path / "out", status=1)
    assert name in said and "outside the model's folder" in said
    assert not (tmp_path / "out").exists()


def test_a_private_file_does_not_become_the_prompt(model, tmp_path):
    (model / "tokenizer.json").rename(tmp_path / "shared.json")
    (model / "tokenizer.json").symlink_to("../shared.json")
    assert modelbay.load_tokenizer(model).encode("a", add_special_tokens=False) == [97]
    (tmp_path / "key").write_text(SECRET)
    (model / "chat_template.jinja").symlink_to("../key")
    with pytest.raises(modelbay.CheckpointError, match="outside the model's folder"):
        modelbay.load_tokenizer(model)


@pytest.mark.parametrize("place", ["inside", "blobs", "shared blobs"])
def test_links_inside_or_into_the_hubs_cache_work(command, converted, tiny_llama, tmp_path, place):
    repository = tmp_path / "hub" / "models--org--name"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (blobs := snapshot / "store" if place == "inside" else repository / "blobs").mkdir()
    for number, file in enumerate(tiny_llama.iterdir()):
        (snapshot / file.name).symlink_to(blob := blobs / f"{number:064x}")
        if place == "shared blobs":
            blob.symlink_to(blob := tmp_path / "hub" / "blobs" / "00" / blob.name)
            blob.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, blob)
    (tmp_path / "alias").symlink_to(snapshot)
    command("convert", tmp_path / "alias", *Q, "-o", out := tmp_path / "out")
    for file in converted.iterdir():
        assert (out / file.name).read_bytes() == file.read_bytes()


def test_no_local_path_is_written(command, model, tmp_path):
    paths = {
        "_name_or_path": f"runs/{SECRET}",
        "teacher": {"_name_or_path": f"/home/{SECRET}/big", "layers": 3},
        "data": [f"C:\\Users\\{SECRET}\\a.jsonl"],
        "mm_vision_tower": f"../{SECRET}/clip",
    }
    tiny.edit_json(model / "config.json", **paths)
    tokens = {"additional_special_tokens": ["/no/think"], "pad_token": "./"}
    tiny.edit_json(model / "tokenizer_config.json", tokenizer_file=f"{SECRET}.json", **tokens)
    for name in ("generation_config.json", "preprocessor_config.json"):
        tiny.write_json(model / name, {"cache_dir": f"~/{SECRET}", "size": 7})
    (tmp_path / SECRET).write_text("{{ messages }}")
    command("convert", model, *Q, "--conv-template", tmp_path / SECRET, "-o", tmp_path / "out")
    written = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()}
    for private in (SECRET, str(tmp_path)):
        assert not [name for name, data in written.items() if private.encode() in data]
    assert json.loads(written["config.json"]) == tiny.LLAMA | {"teacher": {"layers": 3}}
    assert tokens.items() <= json.loads(written["tokenizer_config.json"]).items()
    assert json.loads(written["preprocessor_config.json"]) == {"size": 7}


@pytest.mark.parametrize("name", ["chatglm2-6b", "chatglm-2", "chatglm3-6b"])
def test_a_plugin_that_goes_by_the_name_reads_the_same_model(tmp_path, name):
    example = PLUGINS / "chatglm/src/modelbay_chatglm/examples/chatglm-variants"
    file = shutil.copytree(example, tmp_path / "model") / "config.json"
    tiny.edit_json(file, _name_or_path=f"/home/{SECRET}/{name}-{SECRET}/step-9", rope_ratio=4)
    source = Source.open(file)
    tiny.write_json(file, shareable.config(source))
    assert "mine" not in file.read_text()
    assert Source.open(file).config == source.config


@pytest.mark.parametrize(
    ("folder", "weights", "expected"),
    [(0o755, 0o644, 0o644), (0o755, 0o640, 0o640), (0o755, 0o600, 0o600), (0o700, 0o644, 0o600)],
)
def test_nobody_can_read_the_copy_who_could_not_read_the_weights(
    command, model, tmp_path, request, folder, weights, expected
):
    usual = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(usual))
    model.chmod(folder)
    (model / "model.safetensors").chmod(weights)
    command("convert", model, *Q, "-o", tmp_path / "out")
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {expected}
