"""The keys of a Phi `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class PhiConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    head_norms: bool
    """Whether each head's queries and keys are normalized (`qk_layernorm`)."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        if "n_embd" in settings:
            reason = "that is the layout of 2023. Download the checkpoint's current revision"
            raise settings.error("n_embd", reason)
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 2048)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, fraction=0.5),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "gelu_new"),
            norm_eps=settings.positive("layer_norm_eps", 1e-5),
            head_norms=settings.flag("qk_layernorm", False),
            tied=settings.flag("tie_word_embeddings", False),
        )
