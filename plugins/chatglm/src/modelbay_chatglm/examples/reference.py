"""The publisher's layout in NumPy, for `modelbay plugin check`: transformers does not know it."""

from typing import Any

import numpy as np


def logits(config: dict[str, Any], tensors: dict[str, np.ndarray], ids: list[int]) -> np.ndarray:
    tensors = {name.removeprefix("transformer."): values for name, values in tensors.items()}
    heads, size = config["num_attention_heads"], config["kv_channels"]
    residual_after_norm = config.get("apply_residual_connection_post_layernorm", False)

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        x = x if config.get("rmsnorm", True) else x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors.get(f"{name}.bias", 0)

    def rotate(x: np.ndarray) -> np.ndarray:
        """Interleaved rope on the first half of each head."""
        positions, base = np.arange(len(x), dtype=float)[:, None, None], 1e4
        if "chatglm2" in config.get("_name_or_path", ""):
            positions /= config["rope_ratio"]
        else:
            base *= config["rope_ratio"]
        angle = positions / base ** (np.arange(size // 4) * 4 / size)
        turned = np.ascontiguousarray(x[..., : size // 2]).view(complex) * np.exp(1j * angle)
        return np.concatenate([turned.view(float), x[..., size // 2 :]], -1)

    x = tensors["embedding.word_embeddings.weight"][ids].astype(float)
    mask = np.triu(np.full((len(ids), len(ids)), -np.inf), 1)
    for layer in (f"encoder.layers.{n}" for n in range(config["num_layers"])):
        normed = norm(f"{layer}.input_layernorm", x)
        qkv = linear(f"{layer}.self_attention.query_key_value", normed).reshape(len(ids), -1, size)
        if config.get("multi_query_attention"):
            share = heads // config["multi_query_group_num"]
            q, (k, v) = qkv[:, :heads], np.split(qkv[:, heads:].repeat(share, 1), 2, 1)
        else:
            q, k, v = qkv[:, 0::3], qkv[:, 1::3], qkv[:, 2::3]
        weights = np.exp(np.einsum("thd,shd->hts", rotate(q), rotate(k)) / size**0.5 + mask)
        attended = np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), v)
        x = normed if residual_after_norm else x
        x = x + linear(f"{layer}.self_attention.dense", attended.reshape(len(ids), -1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = np.split(linear(f"{layer}.mlp.dense_h_to_4h", normed), 2, -1)
        x = normed if residual_after_norm else x
        x = x + linear(f"{layer}.mlp.dense_4h_to_h", gate / (1 + np.exp(-gate)) * up)
    if config.get("post_layer_norm", True):
        x = norm("encoder.final_layernorm", x)
    return linear("output_layer", x)
