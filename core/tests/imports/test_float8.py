"""FP8 checkpoints. The format's own library, compressed-tensors, codes and decodes them."""

import ml_dtypes
import numpy as np
import pytest
import quantizers
import tiny
from quantizers import assert_same_weights, write_pair
from safetensors.numpy import save_file

import modelbay


def float8(strategy, scale_name, block=None):
    import torch
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize

    args = QuantizationArgs(num_bits=8, type="float", strategy=strategy, block_structure=block)
    random = np.random.default_rng(0)

    def quantizer(weight):
        grid = block and [-(-size // each) for size, each in zip(weight.shape, block, strict=True)]
        shape = {"tensor": (1,), "channel": (len(weight), 1), "block": grid}[strategy]
        scale = torch.tensor(random.uniform(0.002, 0.004, shape), dtype=torch.float32)
        codes = quantize(torch.from_numpy(weight), scale, None, args, torch.float8_e4m3fn)
        values = dequantize(codes, scale, None, args, torch.float32).numpy()
        stored = codes.contiguous().view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn)
        return {
            "weight": stored,
            scale_name: scale.numpy(),
            "input_scale": np.ones(1, "f4"),
        }, values

    return quantizer


def compressed(**weights):
    groups = {"group_0": {"weights": {"num_bits": 8, "type": "float", **weights}}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": groups,
    }


BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [64, 64]}


@pytest.mark.parametrize(
    ("arguments", "declared", "formats"),
    [
        (("tensor", "weight_scale"), {"quant_method": "fp8"}, {"float8_e4m3fn"}),
        (("channel", "weight_scale"), compressed(strategy="channel"), {"float8_e4m3fn"}),
        (("channel", "weight_scale"), {"quant_method": "fbgemm_fp8"}, {"float8_e4m3fn"}),
        (("block", "weight_scale_inv", [64, 64]), BLOCKS, {"float8_e4m3fn"}),
        (("block", "weight_scale", [32, 16]), compressed(block_structure=[32, 16]), set()),
        (("tensor", "weight_scale"), None, set()),
    ],
    ids=["tensor", "row", "fbgemm", "block", "narrow block", "undeclared"],
)
def test_each_kind_of_scale(tmp_path, arguments, declared, formats):
    assert assert_same_weights(*write_pair(tmp_path, float8(*arguments), declared)) == formats


def test_it_runs_as_it_is_and_converted(tmp_path, scores, command):
    coded, plain = write_pair(tmp_path, float8("block", "weight_scale_inv", [64, 64]), BLOCKS)
    own = scores(coded)
    np.testing.assert_allclose(own, scores(plain, "q0f32"), atol=0.01)  # The KV cache is float16.
    command("convert", coded, "-o", tmp_path / "out")
    assert list(scores(tmp_path / "out")) == list(own)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "F8_E4M3 without scales"),
        ({"weight_scale": np.ones((7, 7), "f4")}, r"which scales \[7, 7\] do not fit"),
        ({"weight_scale": np.ones(1, "f4"), "weight_zero_point": np.ones(1, "f4")}, "zero point"),
    ],
)
def test_scales_that_cannot_be_applied_are_refused(tmp_path, parts, message):
    def quantizer(weight):
        return {"weight": weight.astype(ml_dtypes.float8_e4m3fn), **parts}, weight

    folder = tiny.write_llama(tmp_path, quantization_config=BLOCKS)
    stored, _ = quantizers.quantized(tiny.llama_tensors(tiny.LLAMA), quantizer)
    save_file(stored, folder / "model.safetensors")
    with pytest.raises(modelbay.CheckpointError, match=message):
        quantizers.parameters(folder)
