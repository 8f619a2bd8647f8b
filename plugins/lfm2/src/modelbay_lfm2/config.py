"""The keys of an LFM2 or LFM2-MoE `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope

_CONV, _FULL = "conv", "full_attention"


@attrs.frozen(kw_only=True)
class MoeConfig:
    """A mixture of `count` experts of intermediate size `inner`, with `chosen` for each token."""

    first_layer: int
    """The first layer with experts; those before it have a dense MLP."""
    count: int
    chosen: int
    inner: int
    biased: bool
    """Whether the router has a learned bias for choosing experts (`use_expert_bias`)."""
    renormalize: bool
    scale: float

    @classmethod
    def read(cls, settings: Settings) -> Self:
        count, chosen = settings.size("num_experts", 32), settings.size("num_experts_per_tok", 4)
        if chosen > count:
            raise settings.error("num_experts_per_tok", f"there are only {count} experts")
        has_dense = settings.number("num_dense_layers", 2) != 0
        return cls(
            first_layer=settings.size("num_dense_layers", 2) if has_dense else 0,
            count=count,
            chosen=chosen,
            inner=settings.size("moe_intermediate_size", 1792),
            biased=settings.flag("use_expert_bias", True),
            renormalize=settings.flag("norm_topk_prob", True),
            scale=settings.positive("routed_scaling_factor", 1),
        )


@attrs.frozen(kw_only=True)
class Lfm2Config(ModelConfig):
    attention_layers: tuple[int, ...]
    """The layers with attention; the others have a short convolution."""
    conv_size: int
    conv_bias: bool
    intermediate_size: int
    mixture: MoeConfig | None
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("block_use_swiglu", True)
        settings.require("use_pos_enc", True)
        settings.require("is_causal", True)
        if "Bidirectional" in str(settings.values.get("architectures")):
            raise settings.error("architectures", "only causal models are supported")

        sparse = settings.text("model_type") == "lfm2_moe"
        layers = settings.size("num_hidden_layers")
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 128000)
        theta = settings.positive("theta", 1e6)  # The first releases' name for `rope_theta`.
        inner = settings.size("intermediate_size", 7168) if sparse else _derived_inner(settings)
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", 8),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, theta=theta),
            attention_layers=_attention_layers(settings, layers),
            conv_size=settings.size("conv_L_cache", 3),
            conv_bias=settings.flag("conv_bias", False),
            intermediate_size=inner,
            mixture=MoeConfig.read(settings) if sparse else None,
            norm_eps=settings.positive("norm_eps", 1e-5),
            tied=all(settings.flag(key, True) for key in ("tie_embedding", "tie_word_embeddings")),
        )


def _attention_layers(settings: Settings, layers: int) -> tuple[int, ...]:
    if "layer_types" in settings:
        kinds = settings.choices("layer_types", (_CONV, _FULL), layers)
        return tuple(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    listed = settings.numbers("full_attn_idxs", tuple(range(layers)))
    return tuple(layer for layer in range(layers) if layer in listed)


def _derived_inner(settings: Settings) -> int:
    """A dense model's intermediate size. With `block_auto_adjust_ff_dim`, the config states an
    ungated MLP's size, which is scaled by 2/3 and a multiplier, and rounded up."""
    size = settings.size("block_ff_dim", settings.size("intermediate_size", 12288))
    if not settings.flag("block_auto_adjust_ff_dim", True):
        return size
    size = int(settings.positive("block_ffn_dim_multiplier", 1) * (2 * size // 3))
    multiple = settings.size("block_multiple_of", 256)
    return -(-size // multiple) * multiple
