"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Rename, Reshape, Routing, Settings

_YARN_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_KEYS = {
    **Routing.GGUF_KEYS,
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    **dict.fromkeys(["attention.q_lora_rank", "expert_gating_func", _YARN_MULTIPLIER]),
    **dict.fromkeys(
        f"attention.{each}_length{end}" for each in ("key", "value") for end in ("", "_mla")
    ),
}
_NAMES = {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "shared_expert": "shared_experts",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    # Early files have the head sizes under the plain keys. Later ones have the latent's sizes
    # there, and the head sizes under `_mla`.
    key_size, value_size = (
        settings.size(f"attention.{each}_length_mla", settings.size(f"attention.{each}_length"))
        for each in ("key", "value")
    )
    key_size -= settings.size("rope.dimension_count")
    # Not every file names its scoring function, but only sigmoid routers have a bias.
    sigmoid = any("exp_probs_b" in name for name in checkpoint.tensor_shapes())
    settings.require("expert_gating_func", 2 if sigmoid else 1)
    groups = settings.size("expert_group_count", 1)
    config: dict[str, object] = {
        "q_lora_rank": settings.count("attention.q_lora_rank", 0) or None,
        "qk_nope_head_dim": key_size,
        "v_head_dim": value_size,
        "partial_rotary_factor": None,
        "scoring_func": "sigmoid" if sigmoid else "softmax",
        "topk_method": "noaux_tc" if sigmoid else "group_limited_greedy",
        "n_group": groups,
        "topk_group": settings.size("expert_group_used_count", groups),
        "norm_topk_prob": settings.flag("expert_weights_norm", False),
        "routed_scaling_factor": settings.positive("expert_weights_scale", 1),
    }
    if yarn := settings.section("rope_scaling").values:
        # The converter stores 0.1 * mscale_all_dim.
        weight = round(10 * settings.number(_YARN_MULTIPLIER, 0), 6)
        config["rope_scaling"] = {**yarn, "mscale": weight, "mscale_all_dim": weight}
    rules = [
        *(Rename(*pair) for pair in _NAMES.items()),
        Reshape("k_b_proj", (-1, key_size)),
        Reshape("v_b_proj", (-1, settings.size("attention.kv_lora_rank"))),
    ]
    return GgufImport(keys=_KEYS, config=config, rules=rules)
