"""Recognises the keys of a `config.json` by the names that known families give them."""

import re
from collections.abc import Mapping

from modelbay.json_types import Json, JsonObject
from modelbay.testing.scaffold.kinds import LayerKinds

_SPELLINGS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("head_dim", "kv_channels"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
    "context_length": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "intermediate_size": ("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"),
    "activation": ("hidden_act", "hidden_activation", "activation_function"),
    "norm_eps": (
        "rms_norm_eps",
        "layer_norm_eps",
        "layer_norm_epsilon",
        "layernorm_epsilon",
        "norm_epsilon",
        "norm_eps",
    ),
    "qkv_bias": ("attention_bias", "use_qkv_bias", "qkv_bias", "add_qkv_bias", "use_bias", "bias"),
    "output_bias": ("attention_bias", "use_bias", "bias"),
    "mlp_bias": ("mlp_bias", "use_bias"),
    "window": ("sliding_window",),
    "tied": ("tie_word_embeddings",),
}
_ROPE = {"rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"}
_ORIGINAL = "original_max_position_embeddings"
_NOT_MATHS = re.compile(
    r"^_|dropout|pdrop|_token_id$|^summary_|^initializer_|dtype$|^(architectures|auto_map|"
    r"model_type|pretraining_tp|task_specific_params|transformers\.js_config|"
    r"transformers_version|use_cache|quantization_config)$"
)
_REQUIRED = ("layers", "hidden_size", "heads", "vocab_size", "context_length")
_OTHER_SIZES = {
    r"experts_per_tok|_top_?k$": 2,
    r"^(num|n)_(local_|routed_)?experts$": 4,
    r"(intermediate_size|_ff_dim)$": 96,
    r"head_dim$": 16,
    r"(_rank|_dim)$": 64,
}
"""The largest value that a key gets in an example. The first matching pattern applies."""


class ConfigKeys:
    """A `config.json`, read by our field names whichever spelling it uses for the keys."""

    def __init__(self, values: Mapping[str, Json]) -> None:
        self._values = values
        self.name = {
            field: next((key for key in keys if key in values), keys[0])
            for field, keys in _SPELLINGS.items()
        }
        """The key for each field; where the config has none, the commonest spelling."""

    def value(self, field: str) -> Json:
        return self._values.get(self.name[field])

    def size(self, field: str, default: int = 0) -> int:
        value = self.value(field)
        return value if type(value) is int and value > 0 else default

    @property
    def windowed(self) -> bool:
        return bool(self.size("window")) and self._values.get("use_sliding_window", True)

    @property
    def has_rope(self) -> bool:
        return any(re.search("rope|rotary", key) for key in self._values)

    def missing(self) -> list[str]:
        """Keys that the generated plugin needs, and this config lacks."""
        return [self.name[field] for field in _REQUIRED if self.value(field) is None]

    def unclaimed(self, rope: bool) -> JsonObject:
        """Keys that the generated plugin does not read, and that may change the maths."""
        read = {key for field, key in self.name.items() if field != "window" or self.windowed}
        read |= {*_ROPE, _ORIGINAL} if rope else set()
        return {k: v for k, v in self._values.items() if k not in read and not _NOT_MATHS.search(k)}

    def shrunk(self, kinds: LayerKinds) -> JsonObject:
        """The same architecture at the size of an example."""
        heads = self.size("heads", 4)
        kv_heads = self.size("kv_heads", heads)
        sizes = {"layers": len(kinds.kept) or 2, "hidden_size": 64, "heads": 4, "vocab_size": 320}
        sizes |= {"context_length": 512}
        optional = {"kv_heads": 4 if kv_heads == heads else min(kv_heads, 2), "head_dim": 16}
        optional |= {"intermediate_size": 96, "window": 20}
        sizes |= {field: size for field, size in optional.items() if self.size(field)}
        values = {
            key: _shrunk(key, value)
            for key, value in self._values.items()
            if key == "model_type" or not _NOT_MATHS.search(key)
        }
        values |= {self.name[field]: size for field, size in sizes.items()} | kinds.shrunk()
        return values | {"bos_token_id": 256, "eos_token_id": 258, "pad_token_id": None}


def _shrunk(key: str, value: Json) -> Json:
    if key == _ORIGINAL:
        return 64
    if isinstance(value, dict):
        return {inner: _shrunk(inner, each) for inner, each in value.items()}
    if key in ("short_factor", "long_factor") and isinstance(value, list):
        return value[:8]
    limits = (most for pattern, most in _OTHER_SIZES.items() if re.search(pattern, key))
    return min(value, next(limits, value)) if type(value) is int else value
