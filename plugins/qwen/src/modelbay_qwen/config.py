"""The keys of a Qwen2 or Qwen3 `config.json`: dense, with experts, or with a vision tower."""

from typing import Any, Self

import attrs

from modelbay.plugin import (
    Checkpoint,
    GridSizes,
    ModelConfig,
    Rope,
    Settings,
    read_rope,
    read_rope_of_three_axes,
)
from modelbay_qwen.towers import read_tower

_DECODERS = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
"""The text decoder of each vision model type."""
_KV_HEADS = {"qwen2": 32, "qwen2_moe": 16, "qwen3": 32, "qwen3_moe": 4}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


@attrs.frozen(kw_only=True)
class MoeConfig:
    """A mixture of `count` experts of intermediate size `inner`, with `chosen` for each token."""

    layers: tuple[int, ...]
    """The layers that have experts; the others have a plain MLP."""
    count: int
    chosen: int
    renormalize: bool
    inner: int
    shared_inner: int | None
    """The intermediate size of Qwen2's shared expert, which every token passes through."""

    @classmethod
    def read(cls, settings: Settings, layers: int, qwen3: bool) -> Self:
        # transformers 5 writes the second name.
        count = settings.size(
            "num_experts", settings.size("num_local_experts", 128 if qwen3 else 60)
        )
        chosen = settings.size("num_experts_per_tok", 8 if qwen3 else 4)
        if chosen > count:
            raise settings.error("num_experts_per_tok", f"there are only {count} experts")
        step = settings.size("decoder_sparse_step", 1)
        dense = settings.numbers("mlp_only_layers", ())
        return cls(
            layers=tuple(n for n in range(layers) if (n + 1) % step == 0 and n not in dense),
            count=count,
            chosen=chosen,
            renormalize=settings.flag("norm_topk_prob", False),
            inner=settings.size("moe_intermediate_size", 768 if qwen3 else 1408),
            shared_inner=None if qwen3 else settings.size("shared_expert_intermediate_size", 5632),
        )


@attrs.frozen(kw_only=True)
class QwenConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    head_norms: bool
    """Whether each head's queries and keys are normalized (Qwen3's QK norm)."""
    windows: tuple[int | None, ...]
    mixture: MoeConfig | None
    tied: bool
    tower: GridSizes | None

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint) -> Self:
        model_type = outer.choice("model_type", [*_KV_HEADS, *_DECODERS])
        kind, has_vision = _DECODERS.get(model_type, model_type), model_type in _DECODERS
        settings = _text_settings(outer, kind) if has_vision else outer
        qwen3 = kind.startswith("qwen3")
        layers = settings.size("num_hidden_layers")
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", 128 if kind == "qwen3" else hidden_size // heads)
        context = settings.size("max_position_embeddings", 32768)
        sizes: dict[str, Any] = {"head_dim": head_dim, "context_length": context}
        if not has_vision:
            rope = read_rope(settings, **sizes)
        elif qwen3:
            rope = read_rope_of_three_axes(settings, (24, 20, 20), in_turn=True, theta=5e5, **sizes)
        else:
            rope = read_rope_of_three_axes(
                settings, (16, 24, 24), in_turn=False, theta=1e6, **sizes
            )
        output_bias = qwen3 and settings.flag("attention_bias", False)
        qwen2_bias = kind == "qwen2" or settings.flag("qkv_bias", True)
        return cls(
            layers=layers,
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.optional_size("num_key_value_heads", _KV_HEADS[kind]) or heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=_plain_context(settings, context, rope),
            rope=rope,
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            qkv_bias=output_bias if qwen3 else qwen2_bias,
            output_bias=output_bias,
            head_norms=qwen3,
            windows=_windows(settings, kind, layers),
            mixture=MoeConfig.read(settings, layers, qwen3) if kind.endswith("moe") else None,
            tied=any(each.flag("tie_word_embeddings", False) for each in (outer, settings)),
            tower=read_tower(outer) if has_vision and not checkpoint.lacks("visual") else None,
        )


def _text_settings(outer: Settings, kind: str) -> Settings:
    """A vision model's decoder settings. transformers 4 has them at the top level."""
    own = outer.section("text_config") if "text_config" in outer else outer
    older = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "max_window_layers": 80}
    defaults = older if kind == "qwen2" else {"max_position_embeddings": 128000}
    return Settings({**defaults, **own.values}, own.source)


def _plain_context(settings: Settings, context: int, rope: Rope) -> int:
    """The part of the context in which dual chunk attention is ordinary attention."""
    dual = settings.section("dual_chunk_attention_config")
    if not dual.values:
        return context
    if rope.scaling != "default":
        raise settings.error("dual_chunk_attention_config", "it cannot go with a scaled rope")
    size = dual.size("chunk_size")
    chunk = size - int(dual.number("local_size"))
    if not 0 < chunk <= size:
        raise dual.error("local_size", "it must be less than chunk_size")
    # Positions are clamped past chunk_size and reused from the third chunk on, and scores are
    # scaled past the original context.
    original = int(dual.number("original_max_position_embeddings", 0))
    return min(context, size, 2 * chunk, original if original > 0 else context)


def _windows(settings: Settings, kind: str, layers: int) -> tuple[int | None, ...]:
    """Each layer's window. The four types disagree on what `max_window_layers` means."""
    if not settings.flag("use_sliding_window", False):
        return (None,) * layers
    window = settings.optional_size("sliding_window", 4096)
    limit = settings.number("max_window_layers", 28)
    if kind == "qwen3_moe":
        local = [True] * layers
    elif "layer_types" in settings:
        local = [
            each == _LOCAL for each in settings.choices("layer_types", (_LOCAL, _GLOBAL), layers)
        ]
    elif kind == "qwen2_moe":
        local = [layer % 2 == 0 and layer < limit for layer in range(layers)]
    else:
        local = [layer >= limit for layer in range(layers)]
    return tuple(window if each else None for each in local)
