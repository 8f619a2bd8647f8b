"""Llama: a pre-norm decoder with RMSNorm, rope, grouped-query attention and SwiGLU."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
)
from modelbay_llama.config import LlamaConfig


class Block(Module):
    def __init__(self, config: LlamaConfig) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            window=config.window,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(
            width, config.intermediate_size, config.activation, bias=config.mlp_bias
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(LanguageModel):
    def __init__(self, config: LlamaConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
