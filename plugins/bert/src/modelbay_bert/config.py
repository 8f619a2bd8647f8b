"""The keys of a BERT, RoBERTa or XLM-RoBERTa `config.json`."""

from typing import Self

import attrs

from modelbay.plugin import ModelConfig, Settings, is_cross_encoder


@attrs.frozen(kw_only=True)
class BertConfig(ModelConfig):
    intermediate_size: int
    activation: str
    norm_eps: float
    token_types: int
    first_position: int
    """The first token's position id. RoBERTa's positions start after its padding id."""
    reranks: bool
    """Whether the model is a cross-encoder, which scores a pair of texts."""

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("is_decoder", False)
        settings.require("add_cross_attention", False)
        settings.require("position_embedding_type", "absolute")
        if "AutoModel" in settings.section("auto_map"):
            raise settings.error("auto_map", "a model with code of its own is not plain BERT")
        hidden_size = settings.size("hidden_size", 768)
        heads = settings.size("num_attention_heads", 12)
        if hidden_size % heads:
            raise settings.error("num_attention_heads", f"it must divide the width, {hidden_size}")
        first = (
            0 if settings.text("model_type") == "bert" else settings.count("pad_token_id", 1) + 1
        )
        if (positions := settings.size("max_position_embeddings", 512)) <= first:
            raise settings.error("max_position_embeddings", f"positions start at {first}")
        return cls(
            layers=settings.size("num_hidden_layers", 12),
            hidden_size=hidden_size,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden_size // heads,
            vocab_size=settings.size("vocab_size"),
            context_length=positions - first,
            intermediate_size=settings.size("intermediate_size", 3072),
            activation=settings.activation("hidden_act", "gelu"),
            norm_eps=settings.positive("layer_norm_eps", 1e-12),
            token_types=settings.size("type_vocab_size", 2),
            first_position=first,
            reranks=is_cross_encoder(settings),
        )
