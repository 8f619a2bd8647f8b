"""`modelbay package`: what it writes, replaces and refuses."""

import hashlib
import json
import shutil

import bundles
import pytest
import tiny
from safetensors.numpy import load_file, save_file


@pytest.fixture
def package(command, tiny_llama, tmp_path):
    def run(*flags, model=tiny_llama, status=0):
        return command("package", model, "-q", "q8", "-o", tmp_path / "b", *flags, status=status)

    return run


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_every_file_is_listed_and_names_no_local_path(package, tiny_llama, tmp_path):
    package("--context-window-size", 100, model=tiny_llama / "config.json")
    files = contents(tmp_path / "b")
    listing = json.loads(files.pop("bundle.json"))
    assert listing["version"] == 1
    sums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert {name: each["sha256"] for name, each in listing["files"].items()} == sums
    settings = json.loads(files["settings.json"])
    assert (settings["name"], settings["context"]) == (tiny_llama.name, 100)
    assert not any(bytes(tiny_llama.parent) in data for data in files.values())


def test_only_an_untouched_bundle_is_replaced(package, tmp_path):
    package()
    first = contents(tmp_path / "b")
    package()
    assert contents(tmp_path / "b") == first
    bundles.flip_a_bit(tmp_path / "b/chat_template.jinja")
    edited = contents(tmp_path / "b")
    assert "holds chat_template.jinja" in package(status=1)
    assert contents(tmp_path / "b") == edited
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_refusals_name_the_cause(package, tiny_llama, tmp_path, monkeypatch):
    assert "at most 1024 tokens" in package("--context-window-size", 2000, status=1)
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, model / "model.safetensors")
    tiny.edit_json(model / "config.json", architectures=["LlamaModel"])
    assert "writes no text" in package(model=model, status=1)
    tiny.edit_json(model / "tokenizer_config.json", chat_template=None)
    assert "--conv-template" in package(model=model, status=1)
    monkeypatch.setattr("modelbay.shipping.bundle._LARGEST_WEIGHT", 1000)
    assert "no host can hold" in package(status=1)
    monkeypatch.setenv("PATH", "")
    assert "needs emcc on PATH" in package("--device", "webgpu", status=1)
    assert not (tmp_path / "b").exists()
