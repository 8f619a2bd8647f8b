"""The keys of an RWKV-4 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings


@attrs.frozen(kw_only=True)
class RWKVConfig(ModelConfig):
    attention_size: int
    intermediate_size: int
    norm_eps: float
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        # `rescale_every` is not read: it only keeps float16 sums in range, and these are float32.
        if "head_size" in settings:
            raise settings.error("head_size", "only RWKV-4, which has no heads, is supported")
        hidden_size = settings.size("hidden_size")
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=0,
            kv_heads=0,
            head_dim=0,
            vocab_size=settings.size("vocab_size"),
            context_length=settings.size("context_length", 1024),
            attention_size=settings.size("attention_hidden_size", hidden_size),
            intermediate_size=settings.size("intermediate_size", 4 * hidden_size),
            norm_eps=settings.positive("layer_norm_epsilon", 1e-5),
            tied=settings.flag("tie_word_embeddings", False),
        )
