"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Rename, Settings
from modelbay_gemma4.config import FULL, SLIDING

_SLIDING_PATTERN, _KV_HEADS = "attention.sliding_window_pattern", "attention.head_count_kv"
_KEYS = {
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_used_count": "top_k_experts",
    "final_logit_softcapping": "final_logit_softcapping",
    **dict.fromkeys(
        [_SLIDING_PATTERN, _KV_HEADS, "rope.freq_base_swa", "rope.dimension_count_swa"]
    ),
    **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"]),
}
_NAMES = {
    "^per_layer_token_embd": "model.embed_tokens_per_layer",
    "^per_layer_model_proj": "model.per_layer_model_projection",
    "^per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
    "post_attention_layernorm": "pre_feedforward_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "mlp.gate.scale": "router.scale",
    "mlp.gate": "router.proj",
    "mlp.experts.down_proj.scale": "router.per_expert_scale",
    "mlp.experts": "experts",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    layers, tensors = settings.size("num_hidden_layers"), checkpoint.tensor_shapes()
    if (
        not isinstance(slides := settings.values.get(_SLIDING_PATTERN), list)
        or len(slides) < layers
    ):
        raise settings.error(_SLIDING_PATTERN, "it must say of each layer whether it slides")
    small, large = settings.size("attention.key_length_swa"), settings.size("attention.key_length")
    settings.require("attention.value_length_swa", small)
    settings.require("rope.dimension_count_swa", small)
    kv_heads = _per_layer(settings, _KV_HEADS, layers)
    inner = _per_layer(settings, "feed_forward_length", layers)
    first_full = next((n for n in range(layers) if not slides[n]), 0)
    # GGUF stores the full layers' rope as a divisor for each pair's frequency: 1 for a rotated
    # pair, and a huge one for the rest.
    rotated = settings.section("rope_scaling").numbers("short_factor").count(1)
    config: dict[str, object] = {
        "layer_types": [SLIDING if each else FULL for each in slides[:layers]],
        "per_layer_config": {
            str(n): {"head_dim": small if slides[n] else large, "num_key_value_heads": kv_heads[n]}
            for n in range(layers)
        },
        "rope_scaling": None,
        "rope_parameters": {
            SLIDING: {"rope_theta": settings.positive("rope.freq_base_swa", 1e4)},
            FULL: {
                "rope_type": "proportional",
                "rope_theta": settings.positive("rope_theta"),
                "partial_rotary_factor": 2 * rotated / large,
            },
        },
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] > inner[0],
        "attention_k_eq_v": f"model.layers.{first_full}.self_attn.v_proj.weight" not in tensors,
        "enable_moe_block": "num_experts" in settings,
        "vocab_size_per_layer_input": tensors.get("per_layer_token_embd.weight", [0])[0],
    }
    return GgufImport(keys=_KEYS, config=config, rules=[Rename(*pair) for pair in _NAMES.items()])


def _per_layer(settings: Settings, key: str, layers: int) -> list[int]:
    """A size for each layer, from a key that holds either one number or a list."""
    if not isinstance(settings.values.get(key), list):
        return [settings.size(key)] * layers
    if len(sizes := settings.numbers(key)) < layers:
        raise settings.error(key, f"there are {layers} layers")
    return [int(size) for size in sizes[:layers]]
