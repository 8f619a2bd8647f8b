"""The keys of a StableLM `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class StableLMConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    qkv_bias: bool
    head_norms: bool
    """Whether each head's queries and keys are normalized (`qk_layernorm`)."""
    parallel: bool
    """Whether attention and the MLP both read the block's input (`use_parallel_residual`)."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = hidden_size // heads
        context = settings.size("max_position_embeddings", 4096)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", 32),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, fraction=0.25),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("layer_norm_eps", 1e-5),
            qkv_bias=settings.flag("use_qkv_bias", False),
            head_norms=settings.flag("qk_layernorm", False),
            parallel=settings.flag("use_parallel_residual", False),
            tied=settings.flag("tie_word_embeddings", False),
        )
