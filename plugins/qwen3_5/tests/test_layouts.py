"""The same weights, stored in other ways that published checkpoints use."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.testing import write_example


def logprobs(folder):
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=[*range(30)], max_tokens=0, echo=True, logprobs=0)
    return reply.choices[0].logprobs.token_logprobs[1:]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return logprobs(write_example("modelbay-qwen3-5", tmp_path_factory.mktemp("a"), "qwen3.5-moe"))


@pytest.fixture
def folder(tmp_path):
    return write_example("modelbay-qwen3-5", tmp_path / "model", "qwen3.5-moe")


def text_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name.replace("language_model.", ""): value for name, value in tensors.items()}


@pytest.mark.parametrize("suffix", ["", ".weight"])
def test_joined_experts_beside_a_tower_and_a_draft_head(folder, expected, suffix):
    tensors = text_tensors(folder)
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{n}.{part}.weight") for n in range(6)])
            for part in ("gate_proj", "up_proj", "down_proj")
        )
        tensors[f"{experts}.gate_up_proj{suffix}"] = np.concatenate([gate, up], axis=1)
        tensors[f"{experts}.down_proj{suffix}"] = down
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    unused = ("model.visual.pos_embed.weight", "mtp.layers.0.self_attn.q_proj.weight")
    tensors |= {name: np.ones((3, 5), np.float32) for name in unused}
    save_file(tensors, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    config = {"model_type": "qwen3_5_moe", "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    assert logprobs(folder) == expected


def test_refuses_the_names_of_mlx_whose_norms_hold_other_values(folder):
    tensors = {f"language_model.{name}": value for name, value in text_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(modelbay.ModelbayError, match=r"holds language_model\.model"):
        logprobs(folder)
