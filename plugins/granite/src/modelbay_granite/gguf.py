"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import (
    Checkpoint,
    GgufImport,
    Logarithm,
    Rename,
    Reshape,
    Settings,
    unpair_rotary_rows,
)

_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.inner_size": None,
}
_NAMES = {
    "ssm_in": "mamba.in_proj",
    "ssm_conv1d": "mamba.conv1d",
    "ssm_dt.bias": "mamba.dt_bias",
    "ssm_a": "mamba.A_log",
    "ssm_d": "mamba.D",
    "ssm_norm": "mamba.norm",
    "ssm_out": "mamba.out_proj",
    "mlp.gate": "moe.gate",
    "mlp.experts": "moe.experts",
    "mlp.shared_expert": "mlp",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    experts, tensors = settings.number("num_experts", 0), checkpoint.tensor_shapes()
    shared = "shared_expert_intermediate_size" if experts else "intermediate_size"
    # The converter uses this key to say whether the model has rope at all.
    has_rope = settings.flag("rope.scaling.finetuned", True)
    config: dict[str, object] = {
        "num_local_experts": int(experts),
        "shared_intermediate_size": settings.values.get(shared),
        "position_embedding_type": "rope" if has_rope else "nope",
    }
    if settings.text("model_type") == "granitemoehybrid":
        attends, layers = settings.numbers("attention_layers"), settings.size("num_hidden_layers")
        config |= {
            "layer_types": ["attention" if n in attends else "mamba" for n in range(layers)],
            "mamba_d_head": settings.size("ssm.inner_size") // settings.size("ssm.time_step_rank"),
            "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
            "mamba_proj_bias": any(name.endswith("ssm_in.bias") for name in tensors),
        }
    rules = [
        *unpair_rotary_rows(settings),
        *(Rename(*pair) for pair in _NAMES.items()),
        *(Reshape(f"mamba.{name}", (-1,)) for name in ("A_log", "D", "norm")),
        Logarithm("A_log"),
    ]
    return GgufImport(keys=_KEYS, config=config, rules=rules)
