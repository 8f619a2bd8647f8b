"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Rename, Routing, Settings

_SIGMOID = 2
_KEYS = {
    **Routing.GGUF_KEYS,
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_shared_count": "n_shared_experts",
    "expert_gating_func": None,
}
_DENSE_NAMES = {
    "post_attention_norm": "post_self_attn_layernorm",
    "post_ffw_norm": "post_mlp_layernorm",
    "up_proj": "gate_up_proj",
}
_SPARSE_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "shared_expert": "shared_experts",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    settings.require("expert_gating_func", _SIGMOID)
    names = _DENSE_NAMES if settings.text("model_type") == "glm4" else _SPARSE_NAMES
    config = {"use_qk_norm": any(".q_norm." in name for name in checkpoint.tensor_shapes())}
    return GgufImport(keys=_KEYS, config=config, rules=[Rename(*pair) for pair in names.items()])
