"""The keys of an MPNet `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, is_cross_encoder

BUCKETS = 32
FIRST_POSITION = 2
"""Positions start after the padding id."""


@attrs.frozen(kw_only=True)
class MPNetConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    reranks: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("relative_attention_num_buckets", BUCKETS)
        hidden_size = settings.size("hidden_size", 768)
        heads = settings.size("num_attention_heads", 12)
        if hidden_size % heads:
            raise settings.error("num_attention_heads", f"it must divide the width, {hidden_size}")
        if (positions := settings.size("max_position_embeddings", 512)) <= FIRST_POSITION:
            raise settings.error("max_position_embeddings", f"positions start at {FIRST_POSITION}")
        return cls(
            layers=settings.size("num_hidden_layers", 12),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden_size // heads,
            vocab_size=settings.size("vocab_size", 30527),
            context_length=positions - FIRST_POSITION,
            intermediate_size=settings.size("intermediate_size", 3072),
            activation=settings.activation("hidden_act", "gelu"),
            norm_eps=settings.positive("layer_norm_eps", 1e-12),
            reranks=is_cross_encoder(settings),
        )
