"""The keys of a GPT-NeoX `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class NeoXConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    parallel: bool
    """Whether attention and the MLP both read the block's input (`use_parallel_residual`)."""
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
            kv_heads=heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(
                settings,
                head_dim=head_dim,
                context_length=context,
                theta=settings.positive("rotary_emb_base", 10000),
                fraction=settings.positive("rotary_pct", 0.25),
            ),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "gelu"),
            norm_eps=settings.positive("layer_norm_eps", 1e-5),
            attention_bias=settings.flag("attention_bias", True),
            parallel=settings.flag("use_parallel_residual", True),
            tied=settings.flag("tie_word_embeddings", False),
        )
