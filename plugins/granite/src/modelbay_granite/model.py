"""Granite: Llama's decoder with four constant multipliers, and optional experts and Mamba-2."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    LanguageModel,
    Module,
    ModuleList,
    RMSNorm,
    StateSpace,
    Tensor,
)
from modelbay_granite.config import GraniteConfig


class Block(Module):
    def __init__(self, config: GraniteConfig, layer: int) -> None:
        width, self.scale = config.hidden_size, config.residual_scale
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.mamba = self.self_attn = self.mlp = self.moe = None
        if config.mamba and layer in config.mamba.layers:
            self.mamba = StateSpace(width, config.mamba.sizes, config.norm_eps)
        else:
            self.self_attn = Attention(
                width,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                rope=config.rope,
                scale=config.attention_scale,
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
            )
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        if config.mlp_size:
            self.mlp = GatedMLP(width, config.mlp_size, config.activation, bias=config.mlp_bias)
        if mixture := config.mixture:
            self.moe = Experts(
                width,
                mixture.inner,
                config.activation,
                count=mixture.count,
                chosen=mixture.chosen,
                renormalize=True,
            )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mixer = self.mamba or self.self_attn
        assert mixer is not None
        x = x + mixer(self.input_layernorm(x), batch) * self.scale
        normed = self.post_attention_layernorm(x)
        if self.moe:
            x = x + self.moe(normed) * self.scale
        if self.mlp:
            x = x + self.mlp(normed) * self.scale
        return x


class Granite(LanguageModel):
    def __init__(self, config: GraniteConfig) -> None:
        self.config = config
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.embed_tokens(tokens) * self.config.embedding_scale

    def head(self, x: Tensor) -> Tensor:
        return self.lm_head(x * self.config.logit_scale)
