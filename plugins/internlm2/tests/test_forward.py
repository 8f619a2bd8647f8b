"""transformers does not know this family, so the oracle is a forward pass in NumPy."""

import numpy as np
from safetensors.numpy import load_file

import modelbay
from modelbay.testing import write_example

GROUPS, PER_GROUP, SIZE, CONTEXT, FACTOR = 2, 2, 16, 128, 2


def rotate(x):
    """Dynamic rope, for tokens that arrive one at a time."""
    length = np.arange(1, len(x) + 1)[:, None]
    base = 1e4 * np.maximum(FACTOR * length / CONTEXT - (FACTOR - 1), 1) ** (SIZE / (SIZE - 2))
    angle = ((length - 1) / base ** (np.arange(0, SIZE, 2) / SIZE))[:, None, None]
    first, second = np.split(x, 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angle)
    return np.concatenate([turned.real, turned.imag], -1)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def forward(tensors, ids):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    x = tensors["model.tok_embeddings.weight"][ids].astype(float)
    mask = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for layer in ("model.layers.0", "model.layers.1"):
        qkv = linear(f"{layer}.attention.wqkv", norm(f"{layer}.attention_norm", x))
        qkv = qkv.reshape(len(ids), GROUPS, PER_GROUP + 2, SIZE)
        q, k, v = rotate(qkv)[:, :, :-2], rotate(qkv)[:, :, -2], qkv[:, :, -1]
        weights = np.exp(log_softmax(np.einsum("tghd,sgd->ghts", q, k) / SIZE**0.5 + mask))
        attended = np.einsum("ghts,sgd->tghd", weights, v).reshape(len(ids), -1)
        x = x + linear(f"{layer}.attention.wo", attended)
        normed = norm(f"{layer}.ffn_norm", x)
        gate, up = (linear(f"{layer}.feed_forward.{name}", normed) for name in ("w1", "w3"))
        x = x + linear(f"{layer}.feed_forward.w2", gate / (1 + np.exp(-gate)) * up)
    return log_softmax(linear("output", norm("model.norm", x)))


def test_matches_numpy_past_the_configs_length(tmp_path):
    folder = write_example("modelbay-internlm2", tmp_path)
    ids = np.random.default_rng(0).integers(0, 256, CONTEXT + 60).tolist()
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=ids, max_tokens=0, echo=True, logprobs=0)
    expected = forward(load_file(folder / "model.safetensors"), ids)[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(reply.choices[0].logprobs.token_logprobs[1:], expected, atol=2e-4)
