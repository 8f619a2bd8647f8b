"""The int8 KV cache in a whole model, and the option that chooses it."""

import numpy as np
import pytest
import tiny

import modelbay

SIZES = {"head_dim": 64, "num_attention_heads": 4, "attention_bias": True, "rope_theta": 1e6}
IDS = tiny.random_ids(700)


def gap_to_floats(folder, quantization, plant):
    tensors = tiny.llama_tensors(tiny.LLAMA | SIZES)
    for layer in range(2):
        plant(*(f"model.layers.{layer}.self_attn.{name}_proj" for name in "qk"), tensors)
    model, scores = tiny.write_llama(folder, tensors, **SIZES), []
    for dtype in ("float32", "int8"):
        with modelbay.Engine(model, quantization=quantization, kv_cache_dtype=dtype) as engine:
            scores.append(tiny.prompt_logprobs(engine, IDS))
    return np.abs(scores[0] - scores[1]).mean()


def huge_biases(q, k, tensors):
    """Plant outlier key biases like Qwen2's, in channels that RoPE rotates slowly."""
    tensors[f"{k}.bias"].reshape(-1, 64)[:, [30, 63]] = 120, -120


def huge_weights(q, k, tensors):
    """Plant outlier key channels. The queries shrink to match, so the scores do not change."""
    for name, factor in ((k, 100), (q, 0.01)):
        tensors[f"{name}.weight"].reshape(-1, 64, 96)[:, [5, 37]] *= factor
        tensors[f"{name}.bias"].reshape(-1, 64)[:, [5, 37]] *= factor


@pytest.mark.parametrize(("quantization", "factor"), [("q8", 1.1), ("q0f32", 1.5)])
def test_channels_a_hundred_times_the_rest_do_no_harm(tmp_path, quantization, factor):
    """In q0f32 nothing but the cache is rounded."""
    plain = gap_to_floats(tmp_path, quantization, lambda *_: None)
    gaps = [gap_to_floats(tmp_path, quantization, plant) for plant in (huge_biases, huge_weights)]
    assert 0 < plain < 0.03 and max(gaps) < factor * plain


@pytest.mark.parametrize(
    ("options", "bytes_a_head"),
    [
        ({"quantization": "q8"}, 16 * 2.5 + 8),
        ({"quantization": "q8", "kv_cache_dtype": "float16"}, 16 * 4),
        ({"quantization": "q0f32"}, 16 * 8),
    ],
)
def test_integer_weights_take_it_unless_told_otherwise(tiny_llama, options, bytes_a_head):
    with modelbay.Engine(tiny_llama, **options) as engine:
        assert engine._model.manifest.state_bytes(64) == 64 * 2 * 2 * bytes_a_head


def test_it_is_refused_for_a_gpu_and_beside_a_finished_library(tiny_llama, tmp_path, command):
    flags = ["--kv-cache-dtype", "int8", "-q", "q8"]
    said = command(
        "compile", tiny_llama, *flags, "--device=metal", "-o", tmp_path / "m.tar", status=1
    )
    assert "Only the CPU has an int8 KV cache" in said
    with pytest.raises(modelbay.ModelbayError, match="give it to `compile`"):
        modelbay.Engine(tiny_llama, kv_cache_dtype="float32", model_lib=tmp_path / "m.tar")
