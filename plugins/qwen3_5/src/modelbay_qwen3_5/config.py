"""The keys of a Qwen3.5 or Qwen3-Next `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import (
    Checkpoint,
    GridSizes,
    ModelConfig,
    Settings,
    read_rope_of_three_axes,
)

_LINEAR, _FULL = "linear_attention", "full_attention"


@attrs.frozen(kw_only=True)
class DeltaSizes:
    """The sizes of a gated delta layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_size: int

    @classmethod
    def read(cls, settings: Settings) -> Self:
        key_heads = settings.size("linear_num_key_heads", 16)
        value_heads = settings.size("linear_num_value_heads", 32)
        if value_heads % key_heads:
            reason = f"it must divide the {value_heads} of linear_num_value_heads"
            raise settings.error("linear_num_key_heads", reason)
        settings.require("output_gate_type", "silu", "swish")
        return cls(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=settings.size("linear_key_head_dim", 128),
            value_size=settings.size("linear_value_head_dim", 128),
            conv_size=settings.size("linear_conv_kernel_dim", 4),
        )


@attrs.frozen(kw_only=True)
class MoeConfig:
    """A mixture of `count` experts of intermediate size `inner`, with `chosen` for each token."""

    layers: tuple[int, ...]
    """The layers that have experts; the others have a plain MLP."""
    count: int
    chosen: int
    renormalize: bool
    inner: int
    shared_inner: int

    @classmethod
    def read(cls, settings: Settings, layers: int, is_next: bool) -> Self:
        if not is_next:  # transformers would accept these keys and not apply them.
            settings.require("norm_topk_prob", True)
            settings.require("decoder_sparse_step", 1)
            settings.require("mlp_only_layers", [])
        count = settings.size("num_experts", 512 if is_next else 256)
        chosen = settings.size("num_experts_per_tok", 10 if is_next else 8)
        if chosen > count:
            raise settings.error("num_experts_per_tok", f"there are only {count} experts")
        step = settings.size("decoder_sparse_step", 1)
        dense = settings.numbers("mlp_only_layers", ())
        return cls(
            layers=tuple(n for n in range(layers) if (n + 1) % step == 0 and n not in dense),
            count=count,
            chosen=chosen,
            renormalize=settings.flag("norm_topk_prob", True),
            inner=settings.size("moe_intermediate_size", 512),
            shared_inner=settings.size("shared_expert_intermediate_size", 512),
        )


@attrs.frozen(kw_only=True)
class Qwen35Config(ModelConfig):
    attention_layers: tuple[int, ...]
    """The layers with full attention; the others are gated delta layers."""
    attention_bias: bool
    delta: DeltaSizes
    intermediate_size: int
    mixture: MoeConfig | None
    activation: str
    norm_eps: float
    tied: bool
    tower: GridSizes | None

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint) -> Self:
        kind = outer.text("model_type")
        settings = outer.section("text_config") if kind in ("qwen3_5", "qwen3_5_moe") else outer
        settings.require("attn_output_gate", True)
        settings.require("is_causal", True)
        settings.require("use_sliding_window", False)
        settings.require("dual_chunk_attention_config")

        is_next = kind == "qwen3_next"
        sparse = settings.number("num_experts", 512) != 0 if is_next else "moe" in kind
        layers, head_dim = settings.size("num_hidden_layers"), settings.size("head_dim", 256)
        context = settings.size("max_position_embeddings", 32768)
        has_tower = "vision_config" in outer and not checkpoint.lacks("visual")
        return cls(
            layers=layers,
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads"),
            kv_heads=settings.size("num_key_value_heads", 2 if sparse or is_next else 4),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope_of_three_axes(
                settings,
                (11, 11, 10),
                in_turn=True,
                head_dim=head_dim,
                context_length=context,
                fraction=0.25,
            ),
            attention_layers=_attention_layers(settings, layers),
            attention_bias=settings.flag("attention_bias", False),
            delta=DeltaSizes.read(settings),
            intermediate_size=settings.size("intermediate_size", 5632 if is_next else 12288),
            mixture=MoeConfig.read(settings, layers, is_next) if sparse else None,
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            tied=outer.flag("tie_word_embeddings", settings.flag("tie_word_embeddings", False)),
            tower=_tower(outer.section("vision_config")) if has_tower else None,
        )


def _attention_layers(settings: Settings, layers: int) -> tuple[int, ...]:
    if "layer_types" in settings:
        kinds = settings.choices("layer_types", (_LINEAR, _FULL), layers)
        return tuple(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    interval = settings.size("full_attention_interval", 4)
    return tuple(range(interval - 1, layers, interval))


def _tower(settings: Settings) -> GridSizes:
    settings.require("deepstack_visual_indexes", [])
    defaults = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
    return GridSizes.read(settings, defaults | {"num_position_embeddings": 2304})
