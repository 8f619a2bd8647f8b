"""Quantized forms that are not read."""

import json

import numpy as np
import pytest
import tiny

import modelbay

TENSORS = tiny.llama_tensors(tiny.LLAMA)
PACKED = {"weights": {"num_bits": 4, "type": "int"}}


def declared(**settings):
    return {"quantization_config": settings}


def refusal(model):
    with pytest.raises(modelbay.CheckpointError) as caught:
        modelbay.Engine(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


FORMS = {
    "bitsandbytes": declared(load_in_4bit=True),
    "as hqq": declared(quant_method="hqq"),
    "as nvfp4": declared(quant_method="nvfp4"),
    "as modelopt": declared(quant_method="modelopt", quant_algo="NVFP4"),
    "EXL2": declared(quant_method="exl2"),
    "MLX": {"quantization": {"group_size": 64, "bits": 4}, **declared(group_size=64, bits=4)},
    "AWQ in the gemv layout": declared(quant_method="awq", version="AWQLinearVersion.GEMV"),
    "8-bit AWQ": declared(quant_method="awq", bits=8),
    "GPTQ in the marlin layout": declared(quant_method="gptq", bits=4, is_marlin_format=True),
    "5-bit GPTQ": declared(quant_method="gptq", bits=5),
    "GPTQ packed into int16": declared(quant_method="gptq", bits=4, pack_dtype="int16"),
    "marlin-24, int4": declared(
        quant_method="compressed-tensors", format="marlin-24", config_groups={"a": PACKED}
    ),
    "int4 by its own code": {"quantization_bit": 4},
}


@pytest.mark.parametrize("name", FORMS)
def test_a_declared_form_is_named_and_can_still_be_inspected(tmp_path, command, name):
    folder = tiny.write_llama(tmp_path, TENSORS, **FORMS[name])
    assert name in refusal(folder)
    assert json.loads(command("inspect", folder, "--json"))["default_quantization"] is None


def test_inspect_names_a_form_that_is_kept(tmp_path, command):
    folder = tiny.write_llama(tmp_path, TENSORS, **declared(quant_method="gptq", bits=4))
    report = json.loads(command("inspect", folder, "--json"))
    assert report["default_quantization"] == "gptq_int4"
    assert report["memory"]["gptq_int4"] < report["memory"]["q0f16"]


@pytest.mark.parametrize(
    ("ending", "name"), [("weight.absmax", "bitsandbytes"), ("biases", "MLX"), ("W_q", "HQQ")]
)
def test_a_form_that_only_its_tensors_show(tmp_path, ending, name):
    folder = tiny.write_llama(tmp_path, TENSORS | {f"lm_head.{ending}": np.ones(3, "u1")})
    assert name in refusal(folder)
