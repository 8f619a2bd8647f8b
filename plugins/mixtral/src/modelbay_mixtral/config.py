"""The keys of a Mixtral `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class MixtralConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    experts: int
    chosen_experts: int
    window: int | None
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        context = settings.size("max_position_embeddings", 131072)
        experts = settings.size("num_local_experts", settings.size("num_experts", 8))
        chosen = settings.size("num_experts_per_tok", 2)
        if chosen > experts:
            raise settings.error("num_experts_per_tok", f"there are only {experts} experts")
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=settings.optional_size("num_key_value_heads", 8) or heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context, theta=1e6),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-5),
            experts=experts,
            chosen_experts=chosen,
            window=settings.optional_size("sliding_window"),
            tied=settings.flag("tie_word_embeddings", False),
        )
