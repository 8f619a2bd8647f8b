"""Checkpoints in every form that is read, and the explanations for those that are not."""

import json
import os
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest
import tiny
from safetensors.numpy import save_file

import modelbay
from modelbay.checkpoint.mapping import apply_rules, match_parameters
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.manifest import ParameterInfo
from modelbay.plugin import Fuse, Regroup, Rename, Reshape, Stack, Transpose
from modelbay.runtime.device import Device

# Values that float16 and bfloat16 both hold exactly.
TENSORS = {name: np.round(t * 64) / 64 for name, t in tiny.llama_tensors(tiny.LLAMA).items()}
UP = "model.layers.1.mlp.up_proj.weight"


def scores(model):
    with modelbay.Engine(model, quantization="q8") as engine:
        return list(tiny.prompt_logprobs(engine, tiny.random_ids(20)))


@pytest.fixture
def folder(tmp_path):
    return tiny.write_llama(tmp_path / "a mödel", TENSORS)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return scores(tiny.write_llama(tmp_path_factory.mktemp("plain"), TENSORS))


def shard(folder, save, whole):
    (folder / "model.safetensors").unlink()
    places = {name: f"{number % 3}-{whole}" for number, name in enumerate(TENSORS)}
    for file in set(places.values()):
        save({name: TENSORS[name] for name in TENSORS if places[name] == file}, folder / file)
    tiny.write_json(folder / f"{whole}.index.json", {"weight_map": places})


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_shards_in_each_dtype(folder, expected, dtype):
    shard(
        folder,
        lambda part, file: save_file({n: t.astype(dtype) for n, t in part.items()}, file),
        "model.safetensors",
    )
    (folder / "consolidated.safetensors").write_text("Only the files in the index are opened.")
    assert scores(folder / "config.json") == expected


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files(folder, expected, zipped):
    import torch

    def save(part, file):
        tensors = {name: torch.from_numpy(values).bfloat16() for name, values in part.items()}
        torch.save(tensors, file, _use_new_zipfile_serialization=zipped)

    shard(folder, save, "pytorch_model.bin")
    assert scores(folder) == expected


def test_no_code_from_a_pytorch_file_runs(folder, monkeypatch):
    import torch

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(modelbay.CheckpointError, match="would run code"):
        scores(folder)
    assert not (folder / "ran").exists()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(modelbay.CheckpointError, match=r"modelbay\[torch\]"):
        scores(folder)


def test_a_config_as_editors_save_it(folder, expected):
    config = {key: str(value) for key, value in tiny.LLAMA.items()}
    (folder / "config.json").write_text(json.dumps(config, indent=1), "utf-16", newline="\r\n")
    assert scores(folder) == expected


def test_changed_weights_are_converted_again(folder, expected):
    assert scores(folder) == expected
    save_file(TENSORS | {UP: -TENSORS[UP]}, folder / "model.safetensors")
    assert scores(folder) != expected


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def with_tensors(**changes):
    tensors = {name: values for name, values in (TENSORS | changes).items() if values is not None}
    return lambda folder: save_file(tensors, folder / "model.safetensors")


def with_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def with_index(file):
    def damage(folder):
        (folder / "model.safetensors").unlink()
        tiny.write_json(folder / "model.safetensors.index.json", {"weight_map": {UP: file}})

    return damage


FAULTS = [
    (shutil.rmtree, "neither a folder, nor a GGUF file"),
    (lambda f: (f / "config.json").unlink(), "has no config.json"),
    (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
    (lambda f: (f / "tokenizer.json").unlink(), "has no tokenizer"),
    (lambda f: cut(f / "config.json"), "config.json is not valid JSON"),
    (lambda f: cut(f / "model.safetensors"), "cut off or damaged.*Download it again"),
    (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.x"), "git lfs pull"),
    (with_index("absent.safetensors"), "absent.safetensors is missing"),
    (with_index("../other.safetensors"), "no file in its folder"),
    (with_config(model_type="mystery"), "No installed plugin runs the model type 'mystery'"),
    (with_config(model_type=None), 'has no "model_type"'),
    (with_config(hidden_size=-96), '"hidden_size": -96, but it must be a whole number above 0'),
    (with_config(num_hidden_layers=512, hidden_size=2**18), "TB of memory even at 4 bits"),
    (with_config(is_causal=False), '"is_causal": false'),
    (with_config(num_key_value_heads=4), "not a multiple"),
    (with_config(hidden_act="wiggle"), '"wiggle", but the supported values'),
    (with_config(quantization_config={"quant_method": "hqq"}), "already quantized as hqq"),
    (with_tensors(**{UP: None}), f"lacks {UP}"),
    (with_tensors(**{"lm_head.weight": None}), "lacks lm_head.weight"),
    (
        with_tensors(**{"model.extra": TENSORS[UP]}),
        "holds model.extra, which the model has no place",
    ),
    (
        with_tensors(**{"model.norm.weight": np.ones(5, "f4")}),
        r"\[5\], but config.json implies \[96\]",
    ),
    (with_tensors(**{"a.qweight": np.ones(5, "i4")}), "GPTQ or AWQ"),
    (with_tensors(**{UP: TENSORS[UP].astype(ml_dtypes.float8_e4m3fn)}), "already quantized .F8"),
    (with_tensors(**{UP: TENSORS[UP] * np.nan}), "NaN or infinity"),
    (with_tensors(**{UP: np.sign(TENSORS[UP]) * 2e38}), "too large to quantize.*q0f32"),
]


@pytest.mark.parametrize(("damage", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_explained_in_a_few_lines(folder, damage, message):
    damage(folder)
    with pytest.raises(modelbay.ModelbayError, match=message) as caught:
        scores(folder)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("name", ["", "~nobody-here/model", "word " * 100, "a\0b"])
def test_what_is_no_models_name_is_explained(name):
    with pytest.raises(modelbay.CheckpointError, match="neither a folder, nor a GGUF file"):
        modelbay.load_tokenizer(name)


def test_a_model_too_large_for_memory_names_what_would_fit(folder, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda _: 170_000)
    with pytest.raises(modelbay.ModelbayError, match=r"needs 2\d\d kB .* only 170 kB .* q5 \(1"):
        scores(folder)


def test_mapping_rules_read_any_range_of_rows():
    a, b, c = np.arange(72, dtype=np.float32).reshape(3, 6, 4)
    given = {
        "m.q.w": a,
        "m.k.w": b,
        "m.packed": a,
        "m.conv": b,
        "m.e.0.w": b,
        "m.e.1.w": c,
        "m.f": c,
    }
    rules = [
        Rename("^m", ""),
        Fuse("qk", parts=("q", "k")),
        Regroup("packed", rows=(2, 1)),
        Transpose("conv"),
        Stack("e"),
        Reshape("f", (-1, 3)),
    ]
    expected = {
        "qk.w": np.concatenate([a, b]),
        "packed": a[[0, 1, 3, 4, 2, 5]],
        "conv": b.T,
        "e.w": np.concatenate([b, c]),
        "f": c.reshape(8, 3),
    }
    tensors = {
        n: StoredTensor(n, t.shape, "F32", lambda i, j, t=t: t[i:j]) for n, t in given.items()
    }
    parameters = [
        ParameterInfo(names=[n], shape=list(t.shape), role=None) for n, t in expected.items()
    ]
    for name, tensor in match_parameters(tensors, rules, parameters).items():
        for stop in range(1, tensor.shape[0] + 1):
            for start in range(stop):
                np.testing.assert_array_equal(tensor.read(start, stop), expected[name][start:stop])


def test_some_rows_of_stacked_experts_are_read_without_the_others():
    experts, reads = np.arange(60, dtype=np.float32).reshape(5, 4, 3), []

    def read(start, stop):
        reads.append((start, stop))
        return experts[start:stop]

    stored = {"experts": StoredTensor("experts", experts.shape, "F32", read)}
    rows = apply_rules(stored, [Reshape("experts", (-1, 3))])["experts"].read(7, 10)
    np.testing.assert_array_equal(rows, experts.reshape(-1, 3)[7:10])
    assert reads == [(1, 3)]
