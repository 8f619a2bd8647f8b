"""The keys of a Phi-3 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class Phi3Config(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    window: int | None
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
            settings.require(key, False)
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 4096)
        lookback = settings.optional_size("sliding_window")
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(_rope_settings(settings), head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-5),
            # The publisher's window does not count the token itself, hence 2047 in the 4k model.
            window=lookback + 1 if lookback and lookback < context else None,
            tied=settings.flag("tie_word_embeddings", False),
        )


def _rope_settings(settings: Settings) -> Settings:
    """Add the family's default original context, and accept "yarn" as an early name of longrope."""
    key = "rope_scaling" if settings.section("rope_scaling").values else "rope_parameters"
    rope = dict(settings.section(key).values)
    if "short_factor" in rope and rope.get("rope_type", rope.get("type")) == "yarn":
        rope["rope_type"] = "longrope"
    if "short_factor" in rope:
        rope.setdefault("original_max_position_embeddings", 4096)
    return Settings({**settings.values, key: rope})
