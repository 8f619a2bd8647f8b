"""The keys of a Ministral 3 `config.json`, alone or as the `text_config` of Mistral 3."""

from typing import Self

import attrs

from modelbay.plugin import Checkpoint, ModelConfig, Settings, read_rope
from modelbay_mistral3.tower import TowerConfig

SCALING_BETA = "llama_4_scaling_beta"
_ORIGINAL = "original_max_position_embeddings"
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    _ORIGINAL: 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    SCALING_BETA: 0.1,
}


@attrs.frozen(kw_only=True)
class Mistral3Config(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    window: int | None
    query_growth: float
    growth_period: int
    """Queries are multiplied by `1 + query_growth * log(1 + position // growth_period)`."""
    tied: bool
    tower: TowerConfig | None

    @classmethod
    def read(cls, outer: Settings, checkpoint: Checkpoint) -> Self:
        nested = outer.text("model_type") == "mistral3"
        settings = outer.section("text_config") if nested else outer
        older = settings.choice("model_type", ("ministral3", "mistral"), "mistral") == "mistral"
        settings.require("is_causal", True)
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads if older else 128)
        context = settings.size("max_position_embeddings", 131072 if older else 262144)
        key = "rope_scaling" if "rope_scaling" in settings else "rope_parameters"
        given = settings.section(key)
        rope = given if given.values or older else Settings(_MINISTRAL_ROPE)
        plain = Settings(
            {**settings.values, key: {**rope.values, SCALING_BETA: None}}, settings.source
        )
        has_tower = "vision_config" in outer and not checkpoint.lacks("vision_tower")
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", 8),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(
                plain if SCALING_BETA in rope else settings,
                head_dim=head_dim,
                context_length=context,
            ),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6 if older else 1e-5),
            window=settings.optional_size("sliding_window", 4096 if older else None),
            query_growth=rope.number(SCALING_BETA, 0),
            growth_period=rope.size(_ORIGINAL, context),
            tied=_is_tied(outer, settings),
            tower=TowerConfig.read(outer) if has_tower else None,
        )


def _is_tied(outer: Settings, text: Settings) -> bool:
    """Untied by default: Mistral Small's config omits the key, and has a separate output layer."""
    return text.flag("tie_word_embeddings", outer.flag("tie_word_embeddings", False))
