"""AWQ and GPTQ checkpoints."""

import functools
import re

import numpy as np
import pytest
import quantizers
import tiny
from quantizers import assert_same_weights, awq, gptq, write_pair
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.testing import write_example

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
DOWN = "model.layers.0.mlp.down_proj"


def gptq_pair(folder, bits=4, group=32, sym=True, desc_act=False, writer="autogptq"):
    declared = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym}
    declared |= {"desc_act": desc_act, "meta": {"quantizer": [f"{writer}:1.0"]}}
    declared |= {"checkpoint_format": "gptq_v2"} if writer == "v2" else {}
    return write_pair(folder, lambda w: gptq(w, bits, group, sym, desc_act, writer), declared)


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("group", "formats"), [(32, {"int4_zeros"}), (16, set())])
def test_awq(tmp_path, group, formats):
    pair = write_pair(tmp_path, lambda w: awq(w, group), AWQ | {"group_size": group})
    assert assert_same_weights(*pair) == formats


@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({}, {"int4"}),
        ({"group": -1}, {"int4"}),
        ({"group": 64, "desc_act": True}, {"int4"}),
        ({"sym": False, "desc_act": True}, {"int4_zeros"}),
        ({"sym": False, "writer": "gptqmodel"}, {"int4_zeros"}),
        ({"sym": False, "writer": "v2"}, {"int4_zeros"}),
        ({"bits": 2, "sym": False}, {"int4_zeros"}),
        ({"bits": 3, "sym": False}, {"int4_zeros"}),
        ({"bits": 8}, {"int8"}),
        ({"bits": 8, "sym": False}, set()),
    ],
    ids=str,
)
def test_gptq(tmp_path, options, formats):
    assert assert_same_weights(*gptq_pair(tmp_path, **options)) == formats


def test_an_early_gptq_folder(tmp_path):
    """Its settings are in a side file, which names the weights, and every layer has a bias."""
    coded, plain = gptq_pair(tmp_path)
    tiny.edit_json(coded / "config.json", quantization_config=None)
    tiny.write_json(coded / "quantize_config.json", {"bits": 4, "group_size": 32})
    edit_tensors(coded, lambda t: t.update({f"{DOWN}.bias": np.zeros(96, "f2")}))
    edit_tensors(coded, lambda t: t.pop(f"{DOWN}.g_idx"))
    (coded / "model.safetensors").rename(coded / "gptq_model-4bit-32g.safetensors")
    assert assert_same_weights(coded, plain) == {"int4"}


def test_matrices_that_are_fused_but_differ_in_order_are_decoded(tmp_path):
    coded, plain = gptq_pair(tmp_path, desc_act=True)
    name = "model.layers.0.mlp.up_proj"
    parts, values = gptq(load_file(plain / "model.safetensors")[f"{name}.weight"])
    edit_tensors(coded, lambda t: t.update({f"{name}.{end}": v for end, v in parts.items()}))
    edit_tensors(plain, lambda t: t.update({f"{name}.weight": np.ascontiguousarray(values)}))
    assert_same_weights(coded, plain)
    assert quantizers.parameters(coded)["layers.0.mlp.gate_up_proj.weight"].coding is None


@pytest.mark.parametrize("family", ["gpt2", "internlm2", "mixtral"])
def test_codes_survive_each_kind_of_mapping(tmp_path, family):
    """These transpose, regroup and stack their matrices."""
    plain, coded = (write_example(f"modelbay-{family}", tmp_path / n, family) for n in "ab")

    def quantizer(weight):
        parts, values = awq(weight.T if family == "gpt2" else weight)
        return parts, values.T if family == "gpt2" else values

    def chosen(name):
        return re.search(r"\.\d\..*(?<!gate)\.weight", name)

    stored, values = quantizers.quantized(load_file(plain / "model.safetensors"), quantizer, chosen)
    save_file(stored, coded / "model.safetensors")
    save_file(values, plain / "model.safetensors")
    tiny.edit_json(coded / "config.json", quantization_config=AWQ)
    assert assert_same_weights(coded, plain) == {"int4_zeros"}


@pytest.mark.parametrize(
    "write",
    [
        functools.partial(write_pair, quantizer=awq, declared=AWQ),
        functools.partial(gptq_pair, group=64, desc_act=True),
    ],
    ids=["awq", "activation order"],
)
def test_it_runs_as_it_is_and_converted(tmp_path, scores, command, write):
    coded, plain = write(tmp_path)
    exact, own = scores(plain, "q0f32"), scores(coded)
    assert np.abs(own - exact).max() < 0.1 < exact.std() / 5  # Activations are rounded.
    assert list(scores(coded, "q0f32")) == list(exact)
    command("convert", coded, "-o", tmp_path / "out")
    assert assert_same_weights(tmp_path / "out", plain)
    assert list(scores(tmp_path / "out")) == list(own)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{DOWN}.qzeros"), "qzeros is missing"),
        (lambda t: t.pop(f"{DOWN}.g_idx"), "g_idx is missing"),
        (lambda t: t[f"{DOWN}.g_idx"].fill(99), "does not put 160 inputs into 5 groups"),
        (lambda t: t.update({f"{DOWN}.scales": np.ones((5, 7), "f2")}), "does not fit its scales"),
        (lambda t: t.update({f"{DOWN}.qweight": np.ones((20, 96), "f4")}), "cannot be F32"),
        (lambda t: t.update({f"{DOWN}.weight": np.ones((96, 160), "f2")}), "as floats too"),
    ],
)
def test_damage_is_explained(tmp_path, change, message):
    coded, _ = gptq_pair(tmp_path, desc_act=True)
    edit_tensors(coded, change)
    with pytest.raises(modelbay.CheckpointError, match=message):
        quantizers.parameters(coded)
