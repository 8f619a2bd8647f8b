"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import (
    GgufImport,
    Logarithm,
    Rename,
    Reorder,
    Reshape,
    Rule,
    Settings,
    Shift,
    Split,
)

_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.inner_size": None,
    "full_attention_interval": None,
    "attention.recurrent_layers": None,
    "rope.dimension_sections": None,  # A text's position is the same on all axes.
}
_IN_MIXER = {
    "attn_gate": "in_proj_z",
    "attn_qkv_gate": "attn_qkv_gate",
    "ssm_in": "in_proj_qkvz",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_beta_alpha": "ssm_beta_alpha",
    "ssm_ba": "in_proj_ba",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_ZERO_CENTRED = ("^model.norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm")


def read_gguf(settings: Settings) -> GgufImport:
    layers = settings.size("num_hidden_layers")
    interval = settings.size("full_attention_interval", 4)
    recurrent = settings.values.get("attention.recurrent_layers") or [
        (layer + 1) % interval > 0 for layer in range(layers)
    ]
    key_heads, heads = settings.size("ssm.group_count"), settings.size("ssm.time_step_rank")
    keys, values = 2 * key_heads * settings.size("ssm.state_size"), settings.size("ssm.inner_size")
    size, queries = settings.size("head_dim"), settings.size("num_attention_heads")
    stored = settings.size("num_key_value_heads") * size
    config: dict[str, object] = {
        "linear_value_head_dim": values // heads,
        "layer_types": ["linear_attention" if r else "full_attention" for r in recurrent[:layers]],
    }
    rules: list[Rule] = [
        *(
            Rename(f"layers.{n}.self_attn.qkv_proj", f"layers.{n}.linear_attn.in_proj_qkv")
            for n, is_recurrent in enumerate(recurrent[:layers])
            if is_recurrent
        ),
        *(Rename(theirs, f"linear_attn.{ours}") for theirs, ours in _IN_MIXER.items()),
        Rename("post_attention_norm", "post_attention_layernorm"),
        Split("attn_qkv_gate", ("in_proj_qkv", "in_proj_z"), (keys + values, values)),
        Split("ssm_beta_alpha", ("in_proj_b", "in_proj_a"), (heads, heads)),
        Split("qkv_proj", ("q_proj", "k_proj", "v_proj"), (2 * queries * size, stored, stored)),
        Reshape("shared_expert_gate.weight", (1, -1)),
        Logarithm("A_log"),
        *(Shift(norm, -1) for norm in _ZERO_CENTRED),
    ]
    if settings.text("model_type") != "qwen3_next":
        rules += _by_key_head(key_heads, heads, values // heads, keys)
    return GgufImport(keys=_KEYS, config=config, rules=rules)


def _by_key_head(key_heads: int, heads: int, size: int, keys: int) -> list[Rule]:
    """Rules that reorder the value heads. GGUF assigns them to the key heads round-robin, while the
    model gives adjacent value heads the same key head."""
    order = [head for first in range(key_heads) for head in range(first, heads, key_heads)]
    rows = [head * size + row for head in order for row in range(size)]
    after_keys = [*range(keys), *(keys + row for row in rows)]
    return [
        *(Reorder(name, order) for name in ("in_proj_b", "in_proj_a", "A_log", "dt_bias")),
        *(Reorder(name, after_keys) for name in ("in_proj_qkv", "conv1d")),
        Reorder("in_proj_z", rows),
        Reorder("out_proj", rows, columns=True),
    ]
