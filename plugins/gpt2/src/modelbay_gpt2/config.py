"""The keys of a GPT-2 or GPT-BigCode `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings


@attrs.frozen(kw_only=True)
class GPT2Config(ModelConfig):
    bigcode: bool
    intermediate_size: int
    activation: str
    norm_eps: float
    attention_scale: float
    scale_by_depth: bool
    """Whether attention scores are also divided by the layer's number, counted from 1."""
    tied: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        def size(key: str, alias: str, default: int) -> int:
            return settings.size(alias, settings.size(key, default))

        settings.require("add_cross_attention", False)
        bigcode = settings.text("model_type") == "gpt_bigcode"
        hidden_size = size("n_embd", "hidden_size", 768)
        heads = size("n_head", "num_attention_heads", 12)
        if hidden_size % heads:
            raise settings.error("n_head", f"it must divide the hidden size, {hidden_size}")
        head_dim = hidden_size // heads
        return cls(
            layers=size("n_layer", "num_hidden_layers", 12),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=1 if bigcode and settings.flag("multi_query", True) else heads,
            head_dim=head_dim,
            vocab_size=settings.size("vocab_size", 50257),
            context_length=size("n_positions", "max_position_embeddings", 1024),
            bigcode=bigcode,
            intermediate_size=settings.size("n_inner", 4 * hidden_size),
            activation=settings.activation("activation_function", "gelu_new"),
            norm_eps=settings.positive("layer_norm_epsilon", 1e-5),
            attention_scale=head_dim**-0.5 if settings.flag("scale_attn_weights", True) else 1.0,
            scale_by_depth=not bigcode and settings.flag("scale_attn_by_inverse_layer_idx", False),
            tied=settings.flag("tie_word_embeddings", True),
        )
