"""ModernBERT: a pre-norm encoder with rope and gated MLPs, most of whose layers are local."""

from collections.abc import Callable, Mapping

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    GatedMLP,
    LanguageModel,
    LayerNorm,
    Linear,
    Module,
    ModuleList,
    Tensor,
    attend,
)
from modelbay.plugin import Role
from modelbay_modernbert.config import ModernBertConfig


def _norm(config: ModernBertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, config.norm_eps, bias=config.norm_bias)


class Block(Module):
    def __init__(self, config: ModernBertConfig, layer: int) -> None:
        width, local = config.hidden_size, config.local_layers[layer]
        self.attn_norm = _norm(config) if layer else None  # The embedding ends with a norm.
        self.attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.heads,
            head_dim=config.head_dim,
            rope=config.local_rope if local else config.rope,
            window=config.window if local else None,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            both_ways=True,
            cache=False,
        )
        self.mlp_norm = _norm(config)
        self.mlp = GatedMLP(
            width, config.intermediate_size, config.activation, bias=config.mlp_bias
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.attn_norm(x) if self.attn_norm else x, batch)
        return x + self.mlp(self.mlp_norm(x))


class Pool(Module):
    """Mean pooling for the classifier: applies the final norm, then gives each token its text's
    mean."""

    def __init__(self, config: ModernBertConfig, norm: LayerNorm) -> None:
        self.heads, self.norm = config.heads, norm

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        values = self.norm(x).reshape(batch.tokens, self.heads, -1)
        # With equal scores, attention is a mean.
        means = attend(values, values, values, batch, scale=0.0, both_ways=True, cache=False)
        return means.reshape(batch.tokens, -1)


class ModernBert(LanguageModel):
    def __init__(self, config: ModernBertConfig) -> None:
        self.config, width = config, config.hidden_size
        self.tok_embeddings, self.norm = Embedding(config.vocab_size, width), _norm(config)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.final_norm = _norm(config)
        self.pool = (
            Pool(config, self.final_norm) if config.reranks and config.scores_the_mean else None
        )
        if config.reranks:
            self.head_dense = Linear(
                width,
                width,
                bias=config.head_bias,
                activation=config.head_activation,
                role=Role.SENSITIVE,
            )
            self.head_norm = _norm(config)
            self.classifier = Linear(width, 1, bias=True, role=Role.SENSITIVE)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.norm(self.tok_embeddings(tokens))

    def blocks(self) -> list[Module]:
        return [*self.layers, *filter(None, [self.pool])]

    def finish(self, x: Tensor) -> Tensor:
        return x if self.pool else self.final_norm(x)

    def score(self, x: Tensor, batch: Batch) -> Tensor:
        return self.classifier(self.head_norm(self.head_dense(self.finish(x))))

    def entry_points(self) -> Mapping[str, Callable[[Tensor, Batch], Tensor]]:
        if self.config.reranks:
            return {"scores": self.score}
        return {"states": lambda x, batch: self.finish(x)}
