"""The keys of a Granite `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, StateSpaceSizes, read_rope, read_step_limits

# transformers 5 writes the second name of each.
_MAMBA, _ATTENTION = ("mamba", "linear_attention"), ("attention", "full_attention")


@attrs.frozen(kw_only=True)
class MambaConfig:
    layers: tuple[int, ...]
    """The Mamba-2 layers; the others have attention."""
    sizes: StateSpaceSizes

    @classmethod
    def read(cls, settings: Settings, layers: int) -> Self | None:
        kinds = (_MAMBA[0],) * layers
        if "layer_types" in settings:
            kinds = settings.choices("layer_types", _MAMBA + _ATTENTION, layers)
        if not (own := tuple(layer for layer, kind in enumerate(kinds) if kind in _MAMBA)):
            return None
        heads = settings.size("mamba_n_heads", 128)
        inner = settings.size("mamba_expand", 2) * settings.size("hidden_size")
        given = settings.values.get("mamba_d_head") != "auto"
        sizes = StateSpaceSizes(
            heads=heads,
            head_size=settings.size("mamba_d_head", inner // heads) if given else inner // heads,
            groups=settings.size("mamba_n_groups", 1),
            state_size=settings.size("mamba_d_state", 256),
            conv_size=settings.size("mamba_d_conv", 4),
            activation=settings.activation("hidden_act", "silu"),
            conv_bias=settings.flag("mamba_conv_bias", True),
            bias=settings.flag("mamba_proj_bias", False),
            step_limits=read_step_limits(settings),
        )
        return cls(layers=own, sizes=sizes)


@attrs.frozen(kw_only=True)
class MoeConfig:
    """A mixture of `count` experts of intermediate size `inner`, with `chosen` for each token."""

    count: int
    chosen: int
    inner: int

    @classmethod
    def read(cls, settings: Settings) -> Self | None:
        if not settings.number("num_local_experts", 8):
            return None
        count = settings.size("num_local_experts", 8)
        chosen = settings.size("num_experts_per_tok", 2)
        if chosen > count:
            raise settings.error("num_experts_per_tok", f"there are only {count} experts")
        return cls(count=count, chosen=chosen, inner=settings.size("intermediate_size"))


@attrs.frozen(kw_only=True)
class GraniteConfig(ModelConfig):
    mlp_size: int | None
    """The intermediate size of the dense MLP, which runs in addition to any experts."""
    mixture: MoeConfig | None
    mamba: MambaConfig | None
    activation: str
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        kind, layers = settings.text("model_type"), settings.size("num_hidden_layers")
        dense, hybrid = kind == "granite", kind == "granitemoehybrid"
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 2048)
        positions = "nope" if hybrid else "rope"
        rotates = settings.choice("position_embedding_type", ("rope", "nope"), positions) == "rope"
        mlp_size = settings.size("intermediate_size") if dense else None
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context)
            if rotates
            else None,
            mlp_size=settings.size("shared_intermediate_size", 1024) if hybrid else mlp_size,
            mixture=None if dense else MoeConfig.read(settings),
            mamba=MambaConfig.read(settings, layers) if hybrid else None,
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("attention_bias", False),
            mlp_bias=dense and settings.flag("mlp_bias", False),
            attention_scale=settings.positive("attention_multiplier", 1),
            embedding_scale=settings.positive("embedding_multiplier", 1),
            residual_scale=settings.positive("residual_multiplier", 1),
            logit_scale=1 / settings.positive("logits_scaling", 1),
            tied=settings.flag("tie_word_embeddings", False),
        )
