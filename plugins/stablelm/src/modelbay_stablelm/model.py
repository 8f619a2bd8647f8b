"""StableLM: LayerNorm, rope on part of each head, and SwiGLU after attention or parallel to it."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    LayerNorm,
    Module,
    ModuleList,
    Parameter,
    Tensor,
    op,
)
from modelbay_stablelm.config import StableLMConfig


class HeadNorm(Module):
    """LayerNorm without a bias, and with a gain of its own for each head."""

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        self.weight = Parameter((heads * head_dim,), "float32")
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """`x` has a row for each head of each token."""
        normed = op.layer_norm(x, x.shape[1], eps=self.eps)
        return (normed.reshape(-1, self.weight.shape[0]) * self.weight).reshape(*x.shape)


class Block(Module):
    def __init__(self, config: StableLMConfig) -> None:
        width, eps = config.hidden_size, config.norm_eps
        self.input_layernorm = LayerNorm(width, eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.qkv_bias,
            q_norm=HeadNorm(config.heads, config.head_dim, eps) if config.head_norms else None,
            k_norm=HeadNorm(config.kv_heads, config.head_dim, eps) if config.head_norms else None,
        )
        self.post_attention_layernorm = None if config.parallel else LayerNorm(width, eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + self.self_attn(normed, batch)
        if self.post_attention_layernorm:
            normed = self.post_attention_layernorm(x)
        return x + self.mlp(normed)


class StableLM(LanguageModel):
    def __init__(self, config: StableLMConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
