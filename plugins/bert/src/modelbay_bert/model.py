"""BERT: a post-norm encoder with learned positions and token types."""

from collections.abc import Callable, Mapping

from modelbay.layers import (
    MLP,
    Attention,
    Batch,
    Embedding,
    Formula,
    LanguageModel,
    LayerNorm,
    Linear,
    Module,
    ModuleList,
    Parameter,
    Tensor,
    op,
    rowwise,
)
from modelbay.plugin import Role
from modelbay_bert.config import BertConfig


class Block(Module):
    def __init__(self, config: BertConfig) -> None:
        width = config.hidden_size
        self.attention = Attention(
            width,
            heads=config.heads,
            kv_heads=config.heads,
            head_dim=config.head_dim,
            rope=None,
            qkv_bias=True,
            output_bias=True,
            both_ways=True,
            cache=False,
        )
        self.attention_norm = LayerNorm(width, config.norm_eps)
        self.mlp = MLP(width, config.intermediate_size, config.activation)
        self.mlp_norm = LayerNorm(width, config.norm_eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = self.attention_norm(x + self.attention(x, batch))
        return self.mlp_norm(x + self.mlp(x))


class Bert(LanguageModel):
    def __init__(self, config: BertConfig) -> None:
        self.config, width = config, config.hidden_size
        self.word_embeddings = Embedding(config.vocab_size, width)
        self.position_embeddings = Embedding(config.first_position + config.context_length, width)
        self.token_type_embeddings = Parameter((config.token_types, width), "float32")
        self.norm = LayerNorm(width, config.norm_eps)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        if config.reranks:
            self.pooler = Linear(width, width, bias=True, role=Role.SENSITIVE)
            self.classifier = Linear(width, 1, bias=True, role=Role.SENSITIVE)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        def add_token_type(x: Formula, is_second: Formula, table: Formula) -> Formula:
            return x + is_second.where(table[min(1, self.config.token_types - 1)], table[0])

        first = self.config.first_position
        positions = batch.positions_without(first - 1) + first if first else batch.positions
        x = self.word_embeddings(tokens) + self.position_embeddings(positions)
        return self.norm(rowwise(add_token_type, x, batch.token_types, self.token_type_embeddings))

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        if self.config.reranks:
            return {"scores": lambda x, batch: self.classifier(op.tanh(self.pooler(x)))}
        return {"states": lambda x, batch: x}
