"""The keys of a Nemotron-H `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Routing, Settings, StateSpaceSizes, read_step_limits

MAMBA, ATTENTION, MLP, EXPERTS = "M", "*", "-", "E"
_KINDS = {
    "mamba": MAMBA,
    "linear_attention": MAMBA,
    "attention": ATTENTION,
    "full_attention": ATTENTION,
    "mlp": MLP,
    "moe": EXPERTS,
}


@attrs.frozen(kw_only=True)
class NemotronHConfig(ModelConfig):
    pattern: str
    """One letter for each layer's mixer, as in `hybrid_override_pattern`."""
    mamba: StateSpaceSizes
    intermediate_size: int
    routing: Routing | None
    expert_size: int
    shared_size: int
    latent_size: int | None
    """The routed experts' width, if it is not the hidden size."""
    activation: str
    mlp_bias: bool
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("attention_bias", False)
        settings.require("sliding_window")
        pattern = _read_pattern(settings)
        defaults = {"n_routed_experts": 8, "num_experts_per_tok": 2}
        return cls(
            layers=len(pattern),
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads", 32),
            kv_heads=settings.size("num_key_value_heads", 8),
            head_dim=settings.size("head_dim", settings.size("attention_head_dim", 128)),
            vocab_size=settings.size("vocab_size"),
            context_length=settings.size("max_position_embeddings", 4096),
            pattern=pattern,
            mamba=_read_mamba(settings),
            intermediate_size=settings.size("intermediate_size") if MLP in pattern else 0,
            routing=Routing.read(settings, **defaults) if EXPERTS in pattern else None,
            expert_size=settings.size("moe_intermediate_size", 7688),
            shared_size=settings.size("moe_shared_expert_intermediate_size", 7688),
            latent_size=settings.optional_size("moe_latent_size"),
            activation=settings.activation("mlp_hidden_act", "relu2"),
            mlp_bias=settings.flag("mlp_bias", False),
            norm_eps=settings.positive("layer_norm_epsilon", 1e-5),
            tied=settings.flag("tie_word_embeddings", False),
        )


def _read_pattern(settings: Settings) -> str:
    for key in ("layers_block_type", "layer_types"):
        if isinstance(listed := settings.values.get(key), list) and listed:
            return "".join(_KINDS[kind] for kind in settings.choices(key, _KINDS, len(listed)))
    pattern = settings.text("hybrid_override_pattern")
    if not pattern or set(pattern) - set(_KINDS.values()):
        raise settings.error("hybrid_override_pattern", "each layer is one of M, *, - and E")
    return pattern


def _read_mamba(settings: Settings) -> StateSpaceSizes:
    """Early configs have other names for some keys."""
    limits = "mamba_dt_limit" if "mamba_dt_limit" in settings else "time_step_limit"
    return StateSpaceSizes(
        heads=settings.size("mamba_num_heads", 128),
        head_size=settings.size("mamba_head_dim", 64),
        groups=settings.size("mamba_n_groups", settings.size("n_groups", 8)),
        state_size=settings.size("ssm_state_size", 128),
        conv_size=settings.size("mamba_d_conv", settings.size("conv_kernel", 4)),
        activation=settings.activation("mamba_hidden_act", "silu"),
        conv_bias=settings.flag("mamba_conv_bias", settings.flag("use_conv_bias", True)),
        bias=settings.flag("use_bias", False),
        step_limits=read_step_limits(settings, limits),
    )
