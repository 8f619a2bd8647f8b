"""transformers does not know the publisher's layout, so the oracle is a forward pass in NumPy."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import modelbay
from modelbay.testing import write_example

HEADS, SIZE = 4, 32


def rotate(x, base, slowed):
    angle = np.arange(len(x))[:, None, None] / slowed / base ** (np.arange(SIZE // 4) * 4 / SIZE)
    turned = np.ascontiguousarray(x[..., : SIZE // 2]).view(complex) * np.exp(1j * angle)
    return np.concatenate([turned.view(float), x[..., SIZE // 2 :]], -1)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def forward(tensors, ids, published):
    """As published, or with every switch of the config the other way and ChatGLM2's rope."""
    tensors = {name.removeprefix("transformer."): values for name, values in tensors.items()}

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        x = x if published else x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors.get(f"{name}.bias", 0)

    x = tensors["embedding.word_embeddings.weight"][ids].astype(float)
    mask = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        normed = norm(f"{layer}.input_layernorm", x)
        qkv = linear(f"{layer}.self_attention.query_key_value", normed).reshape(len(ids), -1, SIZE)
        if published:
            q, k, v = qkv[:, :HEADS], qkv[:, [4, 4, 5, 5]], qkv[:, [6, 6, 7, 7]]
        else:
            q, k, v = qkv[:, 0::3], qkv[:, 1::3], qkv[:, 2::3]
        q, k = (rotate(each, *((50e4, 1) if published else (1e4, 4))) for each in (q, k))
        weights = np.exp(log_softmax(np.einsum("thd,shd->hts", q, k) / SIZE**0.5 + mask))
        attended = np.einsum("hts,shd->thd", weights, v).reshape(len(ids), -1)
        x = (x if published else normed) + linear(f"{layer}.self_attention.dense", attended)
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = np.split(linear(f"{layer}.mlp.dense_h_to_4h", normed), 2, -1)
        inner = gate / (1 + np.exp(-gate)) * up
        x = (x if published else normed) + linear(f"{layer}.mlp.dense_4h_to_h", inner)
    return log_softmax(
        linear("output_layer", norm("encoder.final_layernorm", x) if published else x)
    )


@pytest.mark.parametrize("example", ["chatglm", "chatglm-variants"])
def test_matches_numpy(example, tmp_path):
    folder = write_example("modelbay-chatglm", tmp_path, example)
    ids = np.random.default_rng(0).integers(0, 256, 70).tolist()
    with modelbay.Engine(folder, quantization="q0f32") as engine:
        reply = engine.completions.create(prompt=ids, max_tokens=0, echo=True, logprobs=0)
    expected = forward(load_file(folder / "model.safetensors"), ids, example == "chatglm")
    got = reply.choices[0].logprobs.token_logprobs[1:]
    np.testing.assert_allclose(got, expected[range(len(ids) - 1), ids[1:]], atol=2e-4)
