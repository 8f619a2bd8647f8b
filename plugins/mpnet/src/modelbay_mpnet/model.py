"""MPNet: BERT's encoder, with a learned relative position bias that all layers share."""

from collections.abc import Callable, Mapping

import numpy as np

from modelbay.layers import (
    MLP,
    Attention,
    Batch,
    Embedding,
    LanguageModel,
    LayerNorm,
    Linear,
    Module,
    ModuleList,
    Parameter,
    Tensor,
    op,
)
from modelbay.plugin import Role
from modelbay_mpnet.config import BUCKETS, FIRST_POSITION, MPNetConfig

REACH = 128
"""The largest distance with its own entry in the bias (transformers' `max_distance`)."""


def buckets() -> np.ndarray:
    """The relative position bucket of each key offset from -`REACH` to `REACH`.

    Each small distance has its own bucket. Beyond those, each doubling of the distance has two.
    """
    ahead = np.arange(-REACH, REACH + 1)
    near, distance = BUCKETS // 4, np.abs(ahead)
    far = near + np.floor(2 * np.log2(np.maximum(distance, near) / near)).clip(max=near - 1)
    return (np.where(distance < near, distance, far) + (ahead > 0) * BUCKETS // 2).astype(np.int32)


class Block(Module):
    def __init__(self, config: MPNetConfig, relative_bias: Parameter) -> None:
        width, self.relative_bias = config.hidden_size, relative_bias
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
        bias = op.take(self.relative_bias, Tensor.from_const(buckets()), axis=1)
        x = self.attention_norm(x + self.attention(x, batch, bias=bias))
        return self.mlp_norm(x + self.mlp(x))


class MPNet(LanguageModel):
    def __init__(self, config: MPNetConfig) -> None:
        self.config, width = config, config.hidden_size
        self.word_embeddings = Embedding(config.vocab_size, width)
        self.position_embeddings = Embedding(FIRST_POSITION + config.context_length, width)
        self.norm = LayerNorm(width, config.norm_eps)
        self.relative_bias = Parameter((config.heads, BUCKETS), "float32")
        self.layers = ModuleList([Block(config, self.relative_bias) for _ in range(config.layers)])
        if config.reranks:
            self.pooler = Linear(width, width, bias=True, role=Role.SENSITIVE)
            self.classifier = Linear(width, 1, bias=True, role=Role.SENSITIVE)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        places = batch.positions_without(FIRST_POSITION - 1) + FIRST_POSITION
        positions = self.position_embeddings(places)
        return self.norm(self.word_embeddings(tokens) + positions)

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        if self.config.reranks:
            return {"scores": lambda x, batch: self.classifier(op.tanh(self.pooler(x)))}
        return {"states": lambda x, batch: x}
