"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Rename, Settings

_KEYS = {
    "num_hidden_layers": "num_layers",
    "head_dim": "kv_channels",
    "num_key_value_heads": "multi_query_group_num",
    "vocab_size": "padded_vocab_size",
    "max_position_embeddings": "seq_length",
    "intermediate_size": "ffn_hidden_size",
    "rms_norm_eps": "layernorm_epsilon",
    "attention_bias": "add_qkv_bias",
    "mlp_bias": "add_bias_linear",
    "general.name": "_name_or_path",
}


def read_gguf(settings: Settings) -> GgufImport:
    """Translate to the publisher's config keys, from which the generation can be inferred."""
    settings.require("partial_rotary_factor", 0.5)
    grouped = settings.size("num_key_value_heads") < settings.size("num_attention_heads")
    config = {theirs: settings.values.get(usual) for usual, theirs in _KEYS.items()}
    config |= {
        "multi_query_attention": grouped,
        "rope_ratio": settings.positive("rope_theta", 1e4) / 1e4,
    }
    rules = [
        Rename("self_attn.qkv_proj", "self_attention.query_key_value"),
        Rename("up_proj", "gate_up_proj"),
    ]
    return GgufImport(config=config, rules=rules)
