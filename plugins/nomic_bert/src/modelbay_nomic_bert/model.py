"""Nomic Embed: a post-norm encoder like BERT, with rope and gated MLPs."""

from collections.abc import Callable, Mapping

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    GatedMLP,
    LanguageModel,
    LayerNorm,
    Module,
    ModuleList,
    Parameter,
    Tensor,
    rowwise,
)
from modelbay_nomic_bert.config import NomicBertConfig


class Block(Module):
    def __init__(self, config: NomicBertConfig) -> None:
        width = config.hidden_size
        self.attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            both_ways=True,
            cache=False,
        )
        self.norm1 = LayerNorm(width, config.norm_eps)
        self.mlp = GatedMLP(
            width, config.intermediate_size, config.activation, bias=config.mlp_bias
        )
        self.norm2 = LayerNorm(width, config.norm_eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.norm1(x + self.attn(x, batch))
        return self.norm2(x + self.mlp(x))


class NomicBert(LanguageModel):
    def __init__(self, config: NomicBertConfig) -> None:
        width = config.hidden_size
        self.word_embeddings = Embedding(config.vocab_size, width)
        self.token_type_embeddings = Parameter((config.token_types, width), "float32")
        self.emb_ln = LayerNorm(width, config.norm_eps)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        words = self.word_embeddings(tokens)
        return self.emb_ln(
            rowwise(lambda x, types: x + types[0], words, self.token_type_embeddings)
        )

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        return {"states": lambda x, batch: x}
