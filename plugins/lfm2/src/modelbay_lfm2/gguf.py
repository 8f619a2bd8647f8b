"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Rename, Settings

_SIGMOID = 2
_KEYS = {
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_gating_func": None,
}
_NAMES = {
    "^token_embd_norm": "model.norm",
    "input_layernorm": "operator_norm",
    "shortconv": "conv",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    settings.require("expert_gating_func", _SIGMOID)
    settings.require("sliding_window")
    tensors = checkpoint.tensor_shapes()
    config = {
        "full_attn_idxs": settings.values.get("attention_layers"),
        "norm_eps": settings.positive("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
        "use_expert_bias": any("exp_probs_b" in name for name in tensors),
    }
    return GgufImport(keys=_KEYS, config=config, rules=[Rename(*pair) for pair in _NAMES.items()])
