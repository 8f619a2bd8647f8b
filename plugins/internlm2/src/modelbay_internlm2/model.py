"""InternLM2: a pre-norm decoder with RMSNorm, rope, grouped-query attention and SwiGLU."""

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
from modelbay_internlm2.config import InternLM2Config


class Block(Module):
    def __init__(self, config: InternLM2Config) -> None:
        width = config.hidden_size
        self.attention_norm = RMSNorm(width, config.norm_eps)
        self.attention = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.ffn_norm = RMSNorm(width, config.norm_eps)
        self.feed_forward = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attention(self.attention_norm(x), batch)
        return x + self.feed_forward(self.ffn_norm(x))


class InternLM2(LanguageModel):
    def __init__(self, config: InternLM2Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
