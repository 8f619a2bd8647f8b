"""The keys of an Idefics3 or SmolVLM `config.json`. Its sections omit default values."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, TowerSizes, read_rope

_TOWER = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}


@attrs.frozen(kw_only=True)
class Idefics3Config(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    tied: bool
    tower: TowerSizes

    @classmethod
    def read(cls, outer: Settings) -> Self:
        settings = outer.section("text_config")
        settings.require("model_type", "llama")
        for key in (
            "attention_bias",
            "mlp_bias",
            "rope_interleaved",
            "qk_layer_norms",
            "use_resampler",
        ):
            settings.require(key, False)
        tower = TowerSizes.read(
            outer.section("vision_config"), _TOWER, merge=outer.size("scale_factor", 2)
        )
        if tower.side % tower.merge:
            raise outer.error("scale_factor", f"it must divide the {tower.side} patches of a side")
        hidden_size = settings.size("hidden_size", 4096)
        heads = settings.size("num_attention_heads", 32)
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 2048)
        return cls(
            layers=settings.size("num_hidden_layers", 32),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size", 32000),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size", 11008),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            tied=outer.flag("tie_word_embeddings", False),
            tower=tower,
        )
