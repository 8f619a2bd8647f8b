"""Phi: attention and the MLP in parallel after one LayerNorm, with rope on part of each head."""

from modelbay.layers import (
    MLP,
    Attention,
    Batch,
    Embedding,
    Head,
    LanguageModel,
    LayerNorm,
    Module,
    ModuleList,
    Tensor,
)
from modelbay_phi.config import PhiConfig


class Block(Module):
    def __init__(self, config: PhiConfig) -> None:
        width, eps = config.hidden_size, config.norm_eps
        self.input_layernorm = LayerNorm(width, eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=True,
            output_bias=True,
            q_norm=LayerNorm(config.head_dim, eps) if config.head_norms else None,
            k_norm=LayerNorm(config.head_dim, eps) if config.head_norms else None,
        )
        self.mlp = MLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.input_layernorm(x)
        return x + self.self_attn(normed, batch) + self.mlp(normed)


class Phi(LanguageModel):
    def __init__(self, config: PhiConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, bias=True, tied_to=tied_to)
