"""A converted folder keeps its values and the user's edits, and nothing of another model."""

import json
import os
import shutil

import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import modelbay
from modelbay.checkpoint import checksums
from modelbay.checkpoint.kinds import open_folder

CHAT, WEIGHTS = "mlc-chat-config.json", "weights-00001.safetensors"
Q = ("-q", "q4f16_1")


@pytest.fixture
def folder(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "out")


def read(file):
    return json.loads(file.read_text())


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def prompt(folder):
    chat = [{"role": "user", "content": "Hi"}]
    return modelbay.load_tokenizer(folder).apply_chat_template(chat, tokenize=False)


def as_first_released(folder):
    """Without the checksums and the digests that 0.1.0 did not write."""
    manifest = read(folder / "modelbay.json")
    del manifest["checksums"]
    manifest["origin"] = {"config": manifest["origin"]["config"], "weights": "0" * 24}
    tiny.write_json(folder / "modelbay.json", manifest)


@pytest.mark.parametrize("seed", range(3))
def test_one_flipped_bit_is_neither_run_nor_copied(command, folder, tmp_path, seed):
    data = bytearray((folder / WEIGHTS).read_bytes())
    data[np.random.default_rng(seed).integers(len(data) // 4, len(data))] ^= 1
    (folder / WEIGHTS).write_bytes(data)
    assert f"{WEIGHTS} is damaged" in command("run", folder, "Hi", status=1)
    assert f"{WEIGHTS} is damaged" in command("convert", folder, "-o", tmp_path / "2", status=1)


def test_weights_that_are_packed_already_are_not_read_again(folder, monkeypatch):
    modelbay.Engine(folder).close()
    monkeypatch.setattr(checksums, "checksum_of", pytest.fail)
    modelbay.Engine(folder).close()


def test_merges_that_lost_their_end_are_refused(command, tmp_path):
    model, out = tiny.write_llama(tmp_path / "model"), tmp_path / "out"
    (model / "merges.txt").write_text(merges := "#version: 0.2\na t\nc at\n")
    command("convert_weight", model, *Q, "-o", out)
    (out / "merges.txt").write_text(merges, newline="\r\n")  # As git checks it out on Windows.
    assert open_folder(out).read_text("merges.txt") == merges
    (out / "merges.txt").write_text(merges.removesuffix("c at\n"))
    with pytest.raises(modelbay.CheckpointError, match=r"merges\.txt is damaged"):
        open_folder(out).read_text("merges.txt")
    command("convert_weight", model, *Q, "-o", out)
    assert (out / "merges.txt").read_text() == merges


@pytest.mark.parametrize("again", ["convert", "gen_config", "convert_weight"])
def test_converting_again_keeps_edits(command, converted, folder, tiny_llama, again):
    tiny.edit_json(folder / CHAT, temperature=0.125, context_window_size=99, mine=[1])
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="edited")
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    edited = read(folder / CHAT)
    for _ in range(2):
        assert "edits to tokenizer_config.json" in command(again, tiny_llama, *Q, "-o", folder)
    assert (read(folder / CHAT), prompt(folder)) == (edited, "edited")
    assert read(folder / "generation_config.json") == {"top_k": 3}
    (folder / "generation_config.json").unlink()
    command("convert", tiny_llama, *Q, "-o", folder, "--overwrite")
    assert contents(folder) == contents(converted)


def test_a_flag_changes_only_its_own_setting(command, folder, tiny_llama):
    tiny.edit_json(folder / CHAT, top_p=0.5, context_window_size=99, prefill_chunk_size=8)
    flags = ("--sliding-window-size", 128, "--prefill-chunk-size", -1, "--conv-template", "LM")
    command("gen_config", tiny_llama, *Q, *flags, "-o", folder)
    assert read(folder / CHAT) == {
        "model_type": "llama", "quantization": "q4f16_1", "conv_template": "LM", "top_p": 0.5,
        "sliding_window_size": 128,
    }  # fmt: skip


def test_a_template_is_replaced_unless_it_was_edited(command, folder, tiny_llama, tmp_path):
    arguments = ("gen_config", tiny_llama, *Q, "--conv-template", tmp_path / "t", "-o", folder)
    for text in ("first", "second"):
        (tmp_path / "t").write_text(text)
        command(*arguments)
        assert prompt(folder) == text
    (folder / "conv_template.jinja").write_text("edited")
    assert "has been edited" in command(*arguments, status=1)
    command("convert", tiny_llama, *Q, "-o", folder)
    assert prompt(folder) == "edited"


def test_unedited_files_follow_a_checkpoint_that_has_moved(command, folder, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "moved")
    os.utime(model / "model.safetensors", (1, 1))
    before = prompt(folder)
    (model / "chat_template.jinja").write_text("mended")
    command("gen_config", model, *Q, "-o", folder)
    assert prompt(folder) == "mended"
    (model / "chat_template.jinja").unlink()
    command("convert", model, *Q, "-o", folder)
    assert prompt(folder) == before


@pytest.mark.parametrize("how", ["convert", "convert_weight"])
def test_a_converted_folder_passes_on_its_settings(command, folder, tmp_path, how):
    as_first_released(folder)
    (folder / "conv_template.jinja").write_text("mine")
    settings = {"temperature": 0.125, "context_window_size": 99}
    tiny.edit_json(folder / CHAT, conv_template="conv_template.jinja", **settings)
    command(how, folder, "-o", copy := tmp_path / "copy")
    assert (read(copy / CHAT), prompt(copy)) == (read(folder / CHAT), "mine")
    assert (copy / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
    assert WEIGHTS in read(copy / "modelbay.json")["checksums"]


def test_two_fine_tunes_are_not_mixed(command, folder, tiny_llama, tmp_path):
    other, tensors = shutil.copytree(tiny_llama, tmp_path / "other"), tiny.llama_tensors(tiny.LLAMA)
    tensors["model.embed_tokens.weight"][171, 5] += 1
    save_file(tensors, other / "model.safetensors", metadata={"format": "pt"})
    before = contents(folder)
    assert "another checkpoint" in command("gen_config", other, *Q, "-o", folder, status=1)
    command("gen_config", other, *Q, "-o", half := tmp_path / "half")
    assert "another checkpoint" in command("convert_weight", tiny_llama, *Q, "-o", half, status=1)

    (other / "model.safetensors").unlink()  # As with a hub id, whose weights it does not fetch.
    command("gen_config", other, *Q, "-o", folder)
    (other / "chat_template.jinja").write_text("theirs")
    assert "another tokenizer, template" in command("gen_config", other, *Q, "-o", folder, status=1)
    assert contents(folder) == before


def test_a_folder_of_the_first_release_is_not_mixed_either(command, folder, tiny_llama, tmp_path):
    as_first_released(folder)
    command("gen_config", tiny_llama, *Q, "--context-window-size", 99, "-o", folder)
    before, other = contents(folder), tiny.write_llama(tmp_path / "other", seed=1)
    assert "holds other weights" in command("convert", other, *Q, "-o", folder, status=1)
    (other / "chat_template.jinja").write_text("theirs")
    assert "another tokenizer, template" in command("gen_config", other, *Q, "-o", folder, status=1)
    assert contents(folder) == before
    command("convert", tiny_llama, *Q, "-o", folder)
    assert read(folder / CHAT)["context_window_size"] == 99
    assert WEIGHTS in read(folder / "modelbay.json")["checksums"]
