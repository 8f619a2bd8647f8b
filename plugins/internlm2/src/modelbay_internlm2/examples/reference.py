"""InternLM2 in NumPy, for `modelbay plugin check`: transformers does not know this family."""

from typing import Any

import numpy as np


def logits(config: dict[str, Any], tensors: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
    groups = config["num_key_value_heads"]
    size = config["hidden_size"] // config["num_attention_heads"]

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def rotate(x: np.ndarray) -> np.ndarray:
        """Dynamic rope, for tokens that arrive one at a time."""
        length, factor = np.arange(1, len(x) + 1)[:, None], config["rope_scaling"]["factor"]
        stretch = np.maximum(factor * length / config["max_position_embeddings"] - (factor - 1), 1)
        base = 1e4 * stretch ** (size / (size - 2))
        angle = ((length - 1) / base ** (np.arange(0, size, 2) / size))[:, None, None]
        first, second = np.split(x, 2, -1)
        turned = (first + 1j * second) * np.exp(1j * angle)
        return np.concatenate([turned.real, turned.imag], -1)

    x = tensors["model.tok_embeddings.weight"][ids].astype(float)
    mask = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"])):
        qkv = linear(f"{layer}.attention.wqkv", norm(f"{layer}.attention_norm", x))
        qkv = qkv.reshape(len(ids), groups, -1, size)
        q, k, v = rotate(qkv)[:, :, :-2], rotate(qkv)[:, :, -2], qkv[:, :, -1]
        weights = np.exp(np.einsum("tghd,sgd->ghts", q, k) / size**0.5 + mask)
        attended = np.einsum("ghts,sgd->tghd", weights / weights.sum(-1, keepdims=True), v)
        x = x + linear(f"{layer}.attention.wo", attended.reshape(len(ids), -1))
        normed = norm(f"{layer}.ffn_norm", x)
        gate, up = (linear(f"{layer}.feed_forward.{name}", normed) for name in ("w1", "w3"))
        x = x + linear(f"{layer}.feed_forward.w2", gate / (1 + np.exp(-gate)) * up)
    return linear("output", norm("model.norm", x))
