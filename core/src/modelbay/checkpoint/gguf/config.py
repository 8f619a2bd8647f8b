"""Translates a GGUF file's metadata keys into the config.json that they were made from."""

import math
from collections.abc import Mapping

from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.json_types import JsonObject
from modelbay.plugin import Settings

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""Tensors that belong in the config: the divisors of RoPE's frequencies."""
POOLING = "pooling_type"
_MAX_ROPE_PAIRS = 2048
_NO_SUCH_TENSOR = "its tensors are smaller than that. Download the file again"
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.causal": "is_causal",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}
_KV_HEADS = "attention.head_count_kv"
_SCALING = "rope.scaling."
_KNOWN_KEYS = {
    *_KEYS,
    *("block_count", "nextn_predict_layers", "vocab_size", POOLING, "rope.dimension_count"),
    *("attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *(_SCALING + key for key in ("type", "factor", "attn_factor", "finetuned", *_YARN_KEYS)),
}
"""The keys that the core understands. A plugin must account for any other."""


def layers_of(keys: Settings) -> int:
    """The number of layers, without those of a multi-token prediction (draft) head."""
    if (count := keys.size("block_count") - int(keys.number("nextn_predict_layers", 0))) < 1:
        raise keys.error("nextn_predict_layers", "a draft head does not run alone")
    return count


def common_config(keys: Settings, tensors: Mapping[str, StoredTensor]) -> JsonObject:
    """The part of config.json that all architectures share.

    `keys` have the architecture's prefix removed.
    """
    if (embedding := tensors.get("model.embed_tokens.weight")) is None:
        raise CheckpointError(f"{keys.source} has no token_embd.weight. Download it again.")
    widest = max(max(tensor.shape) for tensor in tensors.values())
    _check_sizes(keys, max(widest, len(tensors)))
    config = {ours: keys.values[key] for key, ours in _KEYS.items() if key in keys}
    config = {key: value for key, value in config.items() if type(value) is not int or value}
    config |= {
        "num_hidden_layers": layers_of(keys),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "lm_head.weight" not in tensors,
        "attention_bias": any(".self_attn." in n and n.endswith("_proj.bias") for n in tensors),
        "mlp_bias": any(".mlp." in n and n.endswith("_proj.bias") for n in tensors),
    }
    if keys.number("attention.head_count", 0):
        config |= _heads(keys)
        # With latent attention there is one KV head, whose size is the latent's and not a query's.
        shared = config["num_key_value_heads"] == 1
        size = keys.size("rope.dimension_count", 1) if shared else config["head_dim"]
        if max(config["num_attention_heads"], config["num_key_value_heads"]) > widest // size:
            raise keys.error("attention.head_count", _NO_SUCH_TENSOR)
        config |= _rope(keys, config["head_dim"], tensors)
    return config


def unread(keys: Settings) -> list[str]:
    """The keys that `common_config` does not read, or whose values it cannot express."""
    size, unusual = keys.values.get("attention.key_length"), []
    if size and keys.values.get("attention.value_length", size) != size:
        unusual.append("attention.value_length")
    if isinstance(counts := keys.values.get(_KV_HEADS), list) and len(set(counts) - {0}) > 1:
        unusual.append(_KV_HEADS)
    return [*sorted(keys.values.keys() - _KNOWN_KEYS), *unusual]


def _check_sizes(keys: Settings, most: int) -> None:
    """Refuse a size above `most`. Plugins allocate by them, so a false one could fill memory."""
    for key, value in keys.values.items():
        counts_tokens = key.endswith(("context_length", "sliding_window"))
        items = value if isinstance(value, list) else [value]
        if not counts_tokens and any(type(each) is int and each > most for each in items):
            raise keys.error(key, _NO_SUCH_TENSOR)


def _heads(keys: Settings) -> JsonObject:
    heads, key = keys.size("attention.head_count"), _KV_HEADS
    size = keys.size("attention.key_length", keys.size("embedding_length") // heads)
    if "attention.key_length" not in keys:
        keys.require("attention.value_length", size)
    if not isinstance(keys.values.get(key), list):
        return {"head_dim": size, "num_key_value_heads": keys.size(key, heads)}
    each = keys.numbers(key)[: layers_of(keys)]
    return {
        "head_dim": size,
        "num_key_value_heads": int(max(each, default=0)) or heads,
        "attention_layers": [layer for layer, count in enumerate(each) if count],
    }


def _rope(keys: Settings, head_dim: int, tensors: Mapping[str, StoredTensor]) -> JsonObject:
    config: JsonObject = {}
    if dims := keys.number("rope.dimension_count", 0):
        fraction = dims / head_dim  # Readers multiply this by the size, and round down.
        exact = int(fraction * head_dim) == dims
        config["partial_rotary_factor"] = fraction if exact else math.nextafter(fraction, 2)
    own = {k.removeprefix(_SCALING): v for k, v in keys.values.items() if k.startswith(_SCALING)}
    scaling = Settings(own, f"{keys.source} (rope.scaling)")
    always, short, long = (_factors(tensors.get(name)) for name in ROPE_TENSORS)
    kind = scaling.choice("type", ("none", "linear", "yarn", "longrope"), "linear")
    if always or short or long:
        scaling.require("factor", 0, 1)
        config["rope_scaling"] = {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "attention_factor": scaling.number("attn_factor", 1),
            "original_max_position_embeddings": keys.size("context_length")
            if always
            else scaling.size("original_context_length"),
        }
    elif kind == "longrope":
        raise scaling.error("type", "the file lacks its factors. Convert the model again")
    elif kind != "none" and scaling.number("factor", 0) not in (0, 1):
        scaling.require("attn_factor", 1)
        more = {ours: own[key] for key, ours in _YARN_KEYS.items() if key in own}
        config["rope_scaling"] = {"rope_type": kind, "factor": own["factor"], **more}
    return config


def _factors(tensor: StoredTensor | None) -> list[float]:
    if tensor is None:
        return []
    if len(tensor.shape) != 1 or tensor.shape[0] > _MAX_ROPE_PAIRS:
        raise CheckpointError(f"{tensor.name} is too large for a rope. Download the file again.")
    return [float(str(factor)) for factor in tensor.whole()]
