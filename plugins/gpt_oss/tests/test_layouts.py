import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.plugin import CheckpointError
from modelbay.testing import write_example

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def logprobs(folder, quantization=None):
    with modelbay.Engine(folder, quantization=quantization) as engine:
        reply = engine.completions.create(prompt=[*range(40)], max_tokens=0, echo=True, logprobs=0)
    return np.array(reply.choices[0].logprobs.token_logprobs[1:])


@pytest.fixture
def pair(tmp_path):
    """A checkpoint whose experts are MXFP4, and one with the same values as floats."""
    packed, plain = (write_example("modelbay-gpt-oss", tmp_path / name) for name in ("a", "b"))
    floats, generator = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    tensors = dict(floats)
    for name in [name for name, values in floats.items() if values.ndim == 3]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = generator.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        powers = generator.integers(120, 124, codes.shape[:3], np.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = powers
        values = np.append(E2M1, -E2M1)[codes] * np.exp2(powers - np.float32(127))[..., None]
        floats[name] = values.reshape(experts, outputs, inputs).swapaxes(1, 2).copy()
    save_file(tensors, packed / "model.safetensors")
    save_file(floats, plain / "model.safetensors")
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


def test_mxfp4_runs_and_converts_as_it_is(pair, command, tmp_path):
    packed, plain = pair
    np.testing.assert_array_equal(logprobs(packed, "q0f32"), exact := logprobs(plain, "q0f32"))
    assert np.median(np.abs(logprobs(packed) - exact)) < 0.03  # Only activations are rounded.
    command("convert", packed, "-o", tmp_path / "converted")
    stored = json.loads((tmp_path / "converted/modelbay.json").read_text())["parameters"]
    assert stored["layers.0.mlp.experts.gate_up_proj.weight"]["format"] == "mxfp4"
    np.testing.assert_array_equal(logprobs(tmp_path / "converted"), logprobs(packed))


@pytest.mark.parametrize(
    ("change", "message"), [(lambda x: x | 255, "holds NaN"), (lambda x: x[:3], "do not fit")]
)
def test_damaged_scales_are_refused(pair, change, message):
    tensors = load_file(file := pair[0] / "model.safetensors")
    name = "model.layers.1.mlp.experts.down_proj_scales"
    save_file(tensors | {name: change(tensors[name])}, file)
    with pytest.raises(CheckpointError, match=message):
        logprobs(pair[0])
