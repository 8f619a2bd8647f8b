"""Ministral 3: Llama's decoder, with queries that grow along the text."""

from modelbay.layers import (
    Batch,
    Embedding,
    Formula,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
    attend,
    op,
    rotate,
    rowwise,
)
from modelbay_mistral3.config import Mistral3Config


class Attention(Module):
    def __init__(self, config: Mistral3Config) -> None:
        self.config, width, size = config, config.hidden_size, config.head_dim
        self.qkv_proj = Linear(width, (config.heads + 2 * config.kv_heads) * size)
        self.o_proj = Linear(config.heads * size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        qkv = self.qkv_proj(x).reshape(batch.tokens, -1, config.head_dim)
        q, k, v = op.split(qkv, [config.heads, config.heads + config.kv_heads], axis=1)
        q, k = rotate(q, config.rope, batch), rotate(k, config.rope, batch)
        if config.query_growth:
            q = rowwise(self.grown, q, batch.positions)
        return self.o_proj(attend(q, k, v, batch, window=config.window).reshape(batch.tokens, -1))

    def grown(self, q: Formula, position: Formula) -> Formula:
        # The half keeps a division that is off by its last bit on the right side of a whole number.
        periods = ((position + 0.5) / self.config.growth_period).floor()
        return q * (1 + self.config.query_growth * (1 + periods).log())


class Block(Module):
    def __init__(self, config: Mistral3Config) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Mistral3(LanguageModel):
    def __init__(self, config: Mistral3Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
