"""The keys of a Llama or Mistral `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, read_rope


@attrs.frozen(kw_only=True)
class LlamaConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_bias: bool
    mlp_bias: bool
    window: int | None
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        mistral = settings.text("model_type") == "mistral"
        settings.require("rope_interleaved", False)
        if kinds := settings.values.get("layer_types"):
            kind = "sliding_attention" if mistral and "sliding_window" in settings else None
            settings.require("layer_types", [kind or "full_attention"] * len(kinds))

        hidden_size, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_dim = settings.size("head_dim", hidden_size // heads)
        # The first Llama checkpoints have the context length under another name.
        context = settings.size("max_sequence_length", 131072 if mistral else 2048)
        context = settings.size("max_position_embeddings", context)
        kv_heads = settings.optional_size("num_key_value_heads", 8 if mistral else None)
        return cls(
            layers=settings.size("num_hidden_layers"),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=kv_heads or heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size"),
            context_length=context,
            rope=read_rope(settings, head_dim=head_dim, context_length=context),
            intermediate_size=settings.size("intermediate_size"),
            activation=settings.activation("hidden_act", "silu"),
            norm_eps=settings.positive("rms_norm_eps", 1e-6),
            attention_bias=settings.flag("attention_bias", False),
            mlp_bias=settings.flag("mlp_bias", False),
            window=settings.optional_size("sliding_window", 4096) if mistral else None,
            tied=settings.flag("tie_word_embeddings", False),
        )
