"""The keys of a Ministral 3 `config.json`, alone or as the `text_config` of Mistral 3."""

from typing import Self

import attrs

from modelbay.plugin import Checkpoint, ModelConfig, Settings, read_rope
from modelbay_mistral3.tower import Tower

GROWTH = "llama_4_scaling_beta"
_ORIGINAL = "original_max_position_embeddings"
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    _ORIGINAL: 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    GROWTH: 0.1,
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
    tower: Tower | None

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
        plain = Settings({**settings.values, key: {**rope.values, GROWTH: None}}, settings.source)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", 8),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(
                plain if GROWTH in rope else settings, head_dim=head_dim, context_length=context
            ),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6 if older else 1e-5),
            window=settings.optional_size("sliding_window", 4096 if older else None),
            query_growth=rope.number(GROWTH, 0),
            growth_period=rope.size(_ORIGINAL, context),
            tied=_is_tied(outer, settings),
            tower=None
            if "vision_config" not in outer or checkpoint.lacks("vision_tower")
            else Tower.read(outer),
        )


def _is_tied(outer: Settings, text: Settings) -> bool:
    """Mistral Small says it nowhere, and has a head of its own."""
    return text.flag("tie_word_embeddings", outer.flag("tie_word_embeddings", False))
