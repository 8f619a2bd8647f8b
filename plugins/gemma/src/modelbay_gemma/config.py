"""The keys of a Gemma 1, 2 or 3 `config.json`."""

import math
from typing import Self

import attrs

from modelbay.plugin import Checkpoint, ModelConfig, Rope, Settings, TowerSizes, read_rope

_GEMMA2 = {
    "num_hidden_layers": 26,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
}
# transformers' defaults by generation. Multimodal checkpoints omit any key that equals its default,
# even sizes.
_DEFAULTS: dict[int, dict[str, int]] = {
    1: {"num_key_value_heads": 16, "max_position_embeddings": 8192},
    2: _GEMMA2 | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    3: _GEMMA2 | {"vocab_size": 262208, "max_position_embeddings": 131072},
}
_SIGLIP = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


@attrs.frozen(kw_only=True)
class GemmaConfig(ModelConfig):
    generation: int
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    attention_scale: float
    attention_softcap: float | None
    logit_softcap: float | None
    local_layers: tuple[bool, ...]
    """For each layer, whether it uses `window` and `local_rope`. The others are global, and use
    `rope`."""
    window: int | None
    local_rope: Rope
    tied: bool
    tower: TowerSizes | None

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint) -> Self:
        model_type = outer.text("model_type")
        generation = {"gemma": 1, "gemma2": 2}.get(model_type, 3)
        own = outer.section("text_config") if model_type == "gemma3" else outer
        settings = Settings({**_DEFAULTS[generation], **own.values}, own.source)
        settings.require("use_bidirectional_attention", False)
        if generation != 2:  # transformers would accept the key and not apply it.
            settings.require("attn_logit_softcapping")

        layers, head_dim = settings.size("num_hidden_layers"), settings.size("head_dim", 256)
        context = settings.size("max_position_embeddings")
        rope, local_rope = _ropes(settings, generation, head_dim, context)
        scalar = settings.positive("query_pre_attn_scalar", 256) if generation > 1 else head_dim
        has_tower = "vision_config" in outer and not checkpoint.lacks("vision_tower")
        return cls(
            layers=layers,
            hidden_size=settings.size("hidden_size"),
            heads=settings.size("num_attention_heads"),
            kv_heads=settings.size("num_key_value_heads"),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=rope,
            generation=generation,
            intermediate_size=settings.size("intermediate_size"),
            activation=_activation(settings, generation),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("attention_bias", False),
            attention_scale=scalar**-0.5,
            attention_softcap=_softcap(settings, "attn_logit_softcapping"),
            logit_softcap=_softcap(settings, "final_logit_softcapping"),
            local_layers=_local_layers(settings, generation, layers),
            window=settings.optional_size("sliding_window"),
            local_rope=local_rope,
            tied=outer.flag("tie_word_embeddings", settings.flag("tie_word_embeddings", True)),
            tower=_tower(outer) if has_tower else None,
        )


def _tower(outer: Settings) -> TowerSizes:
    settings = outer.section("vision_config")
    settings.require("model_type", "siglip_vision_model")
    tower = TowerSizes.read(settings, _SIGLIP)
    tokens = outer.size("mm_tokens_per_image", 256)
    if (side := math.isqrt(tokens)) ** 2 != tokens or tower.side % side:
        raise outer.error(
            "mm_tokens_per_image", f"it must be a square that tiles {tower.side} patches a side"
        )
    return attrs.evolve(tower, merge=tower.side // side)


def _softcap(settings: Settings, key: str) -> float | None:
    return settings.positive(key) if key in settings else None


def _activation(settings: Settings, generation: int) -> str:
    if generation > 1 or "hidden_activation" in settings:
        return settings.activation("hidden_activation", "gelu_pytorch_tanh")
    # The first releases say "gelu" but mean its tanh approximation.
    activation = settings.activation("hidden_act", "gelu")
    return "gelu_tanh" if activation == "gelu" else activation


def _local_layers(settings: Settings, generation: int, layers: int) -> tuple[bool, ...]:
    if generation == 1:
        return (False,) * layers
    if "layer_types" not in settings:
        period = 2 if generation == 2 else settings.size("sliding_window_pattern", 6)
        return tuple((layer + 1) % period > 0 for layer in range(layers))
    return tuple(
        kind == _LOCAL for kind in settings.choices("layer_types", (_LOCAL, _GLOBAL), layers)
    )


def _ropes(settings: Settings, generation: int, head_dim: int, context: int) -> tuple[Rope, Rope]:
    """The ropes of the global and the local layers. They differ only in Gemma 3."""

    def read(values: dict[str, object], theta: float) -> Rope:
        return read_rope(Settings(values), head_dim=head_dim, context_length=context, theta=theta)

    if generation < 3:
        rope = read({**settings.values}, 1e4)
        return rope, rope
    nested = settings.section("rope_parameters")
    if nested.values.keys() - {_LOCAL, _GLOBAL}:
        raise settings.error("rope_parameters", f"its keys must be {_LOCAL} and {_GLOBAL}")
    local_theta = settings.positive("rope_local_base_freq", 1e4)
    return (
        read({**settings.values, "rope_parameters": nested.section(_GLOBAL).values}, 1e6),
        read({"rope_parameters": nested.section(_LOCAL).values}, local_theta),
    )
