"""Folders that contradict themselves, read as transformers reads them."""

import numpy as np
import pytest
import quantizers
import tiny
from click.testing import CliRunner
from safetensors.numpy import save_file

import modelbay
from modelbay.cli import main
from modelbay.pipeline.source import Source

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def test_a_stored_head_that_differs_from_the_tied_embedding_is_used(tiny_llama, tmp_path):
    folder = tiny.write_llama(tmp_path / "m", tiny.llama_tensors(tiny.LLAMA))
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    out, library, scores = tmp_path / "out", tmp_path / "model.tar", []
    for command, output in (("convert", out), ("compile", library)):
        done = CliRunner().invoke(main, [command, str(folder), "-q", "q0f32", "-o", str(output)])
        assert done.exit_code == 0, done.output
    for model, lib in ((tiny_llama, None), (folder, None), (folder, library), (out, None)):
        with modelbay.Engine(model, quantization="q0f32", model_lib=lib) as engine:
            scores.append(list(tiny.prompt_logprobs(engine, tiny.random_ids(20))))
    assert scores[0] == scores[1] == scores[2] == scores[3]


def test_an_equal_copy_stays_tied_until_one_value_changes(tmp_path):
    tensors = tiny.llama_tensors(tiny.LLAMA)
    tensors[HEAD] = tensors[EMBEDDING].copy()
    tiny.write_llama(tmp_path, tensors, tie_word_embeddings=True)
    assert Source.open(tmp_path).fetched(weights=True).config.tied
    tensors[HEAD][-1, -1] += 1
    tiny.write_llama(tmp_path, tensors, tie_word_embeddings=True)
    assert not Source.open(tmp_path).fetched(weights=True).config.tied


def write_shards(folder, holder):
    """Both shards have the final norm, filled with their number. The index names `holder`."""
    tensors = tiny.llama_tensors(tiny.LLAMA)
    (tiny.write_llama(folder) / "model.safetensors").unlink()
    parts = {"1.safetensors": {HEAD: tensors.pop(HEAD)}, "2.safetensors": tensors}
    for file, part in parts.items():
        save_file(part | {NORM: np.full(96, int(file[0]), "f4")}, folder / file)
    places = {name: file for file, part in parts.items() for name in part if name != NORM}
    index = {"weight_map": places | ({NORM: holder} if holder else {})}
    tiny.write_json(folder / "model.safetensors.index.json", index)
    return folder


@pytest.mark.parametrize("shard", [1, 2])
def test_the_index_decides_which_copy_counts(tmp_path, shard):
    tensors = quantizers.parameters(write_shards(tmp_path, f"{shard}.safetensors"))
    assert set(tensors["norm.weight"].whole()) == {shard}


def test_copies_that_the_index_does_not_settle_are_refused(tmp_path):
    with pytest.raises(modelbay.CheckpointError, match=f"Several shards .* hold {NORM}"):
        quantizers.parameters(write_shards(tmp_path, None))


def test_an_edited_index_packs_the_weights_again(tmp_path):
    before = Source.open(write_shards(tmp_path, "1.safetensors")).weights_stamp()
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(f'"{NORM}": "1', f'"{NORM}": "2'))
    assert Source.open(tmp_path).weights_stamp() != before


def test_copies_that_a_plugin_cannot_part_are_refused(tmp_path, monkeypatch):
    """As if the plugin had its own name for the head."""
    monkeypatch.setattr("modelbay.checkpoint.tied.HEAD", "output.weight")
    tiny.write_llama(tmp_path, tiny.llama_tensors(tiny.LLAMA), tie_word_embeddings=True)
    with pytest.raises(modelbay.CheckpointError, match=f"ties {HEAD} to {EMBEDDING}"):
        modelbay.Engine(tmp_path, quantization="q0f32")
