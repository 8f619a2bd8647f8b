"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import Checkpoint, GgufImport, Logarithm, Rename, Reshape, Rule, Settings

_KEYS = {
    "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "state_size",
    "ssm.group_count": "n_groups",
    "ssm.inner_size": "intermediate_size",
    "ssm.time_step_rank": "time_step_rank",
    "ssm.dt_b_c_rms": None,
}
_NAMES = {
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
    "input_layernorm": "norm",
    "ssm_x": "mixer.x_proj",
    "ssm_dt": "mixer.dt_proj",
}


def read_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    settings.require("ssm.dt_b_c_rms", False)
    tensors = checkpoint.tensor_shapes()
    config: dict[str, object] = {
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
        "use_bias": any(name.endswith("ssm_in.bias") for name in tensors),
    }
    rules: list[Rule] = [*(Rename(*pair) for pair in _NAMES.items()), Logarithm("A_log")]
    if settings.text("model_type") == "mamba2":
        heads = settings.size("ssm.time_step_rank")
        config |= {"num_heads": heads, "head_dim": settings.size("ssm.inner_size") // heads}
        rules += [Reshape(f"mixer.{name}", (-1,)) for name in ("A_log", "D", "norm")]
        rules.append(Rename("dt_proj.bias", "dt_bias"))
    return GgufImport(keys=_KEYS, config=config, rules=rules)
