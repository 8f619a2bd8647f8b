"""The keys of a LLaVA `config.json`. Its two sections omit default values."""

from typing import Self

import attrs

from modelbay.plugin import CheckpointError, ModelConfig, Settings, read_rope

_PUBLISHED_TOWER = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "image_size": 336,
    "patch_size": 14,
}


@attrs.frozen(kw_only=True)
class Tower:
    width: int
    inner: int
    heads: int
    layers: int
    """The number of layers that run: those up to the one whose output is the features."""
    image_size: int
    patch_size: int
    activation: str
    norm_eps: float

    @classmethod
    def read(cls, outer: Settings) -> Self:
        outer.require("vision_feature_select_strategy", "default")
        given = "vision_config" in outer
        settings = outer.section("vision_config") if given else Settings(_PUBLISHED_TOWER)
        settings.require("model_type", "clip_vision_model")
        settings.require("num_channels", 3)
        stored = settings.size("num_hidden_layers", 12)
        index = outer.number("vision_feature_layer", -2)
        if index not in range(-stored - 1, stored + 1):
            raise outer.error("vision_feature_layer", f"the tower has {stored} layers")
        tower = cls(
            width=settings.size("hidden_size", 768),
            inner=settings.size("intermediate_size", 3072),
            heads=settings.size("num_attention_heads", 12),
            layers=int(index) % (stored + 1),
            image_size=settings.size("image_size", 224),
            patch_size=settings.size("patch_size", 32),
            activation=settings.activation("hidden_act", "quick_gelu"),
            norm_eps=settings.positive("layer_norm_eps", 1e-5),
        )
        if tower.image_size % tower.patch_size:
            raise settings.error("patch_size", f"it must divide the image size, {tower.image_size}")
        if tower.width % tower.heads:
            raise settings.error("num_attention_heads", f"it must divide the width, {tower.width}")
        return tower


@attrs.frozen(kw_only=True)
class LlavaConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    window: int | None
    tied: bool
    tower: Tower
    projector_activation: str
    projector_bias: bool

    @classmethod
    def read(cls, outer: Settings) -> Self:
        if "text_config" not in outer:
            raise CheckpointError(
                'config.json has no "text_config": this is the original LLaVA layout, whose vision '
                "tower is kept elsewhere. Use the -hf layout, such as llava-hf/llava-1.5-7b-hf."
            )
        settings = outer.section("text_config")
        mistral = settings.choice("model_type", ("llama", "mistral"), "llama") == "mistral"
        settings.require("attention_bias", False)
        settings.require("mlp_bias", False)
        hidden_size = settings.size("hidden_size", 4096)
        heads = settings.size("num_attention_heads", 32)
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 131072 if mistral else 2048)
        return cls(
            layers=settings.size("num_hidden_layers", 32),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.optional_size("num_key_value_heads", 8 if mistral else None) or heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size", 32000),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size", 14336 if mistral else 11008),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            window=settings.optional_size("sliding_window", 4096) if mistral else None,
            tied=any(each.flag("tie_word_embeddings", False) for each in (outer, settings)),
            tower=Tower.read(outer),
            projector_activation=outer.activation("projector_hidden_act", "gelu"),
            projector_bias=outer.flag("multimodal_projector_bias", True),
        )
