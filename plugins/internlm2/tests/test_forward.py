"""Dynamic rope differs from plain rope only past the length that `plugin check` reaches."""

import json

import numpy as np
from safetensors.numpy import load_file

import modelbay
from modelbay.testing import write_example
from modelbay_internlm2.examples.reference import logits


def test_matches_numpy_past_the_configs_length(tmp_path):
    folder = write_example("modelbay-internlm2", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    ids = np.random.default_rng(0).integers(0, 256, config["max_position_embeddings"] + 60).tolist()
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=ids, max_tokens=0, echo=True, logprobs=0)
    rows = logits(config, load_file(folder / "model.safetensors"), ids)
    expected = (rows - np.log(np.exp(rows).sum(-1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], expected, atol=2e-4)
