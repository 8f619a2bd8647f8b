"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Logarithm, Rename, Reshape, Routing, Settings
from modelbay_nemotron_h.config import ATTENTION, EXPERTS, MAMBA, MLP

_KEYS = {
    **Routing.GGUF_KEYS,
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    **dict.fromkeys(["ssm.inner_size", "expert_shared_count"]),
}
_NAMES = {
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
    "input_layernorm": "norm",
    "ssm_dt.bias": "mixer.dt_bias",
    "self_attn": "mixer",
    "mlp": "mixer",
    "shared_expert": "shared_experts",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_KIND_BY_TENSOR = {"ssm_in": MAMBA, "self_attn.o_proj": ATTENTION, "mlp.gate": EXPERTS}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    tensors = checkpoint.tensor_shapes()

    def kind(layer: int) -> str:
        names = {
            f"model.layers.{layer}.{name}.weight": each for name, each in _KIND_BY_TENSOR.items()
        }
        return next((each for name, each in names.items() if name in tensors), MLP)

    inner = (shape[0] for name, shape in tensors.items() if name.endswith("mlp.up_proj.weight"))
    config: dict[str, object] = {
        "hybrid_override_pattern": "".join(map(kind, range(settings.size("num_hidden_layers")))),
        "intermediate_size": next(inner, None),
        "mamba_head_dim": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        "use_bias": any(name.endswith("ssm_in.bias") for name in tensors),
    }
    # The converter may permute the query and key rows alike, which is harmless without rope.
    rules = [
        *(Rename(*pair) for pair in _NAMES.items()),
        *(Reshape(f"mixer.{name}", (-1,)) for name in ("A_log", "D", "norm")),
        Logarithm("A_log"),
    ]
    return GgufImport(keys=_KEYS, config=config, rules=rules)
