"""The keys of an InternLM2 `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class InternLM2Config(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = hidden_size // heads
        context = settings.size("max_position_embeddings", 2048)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("bias", True),
            tied=settings.flag("tie_word_embeddings", False),
        )
