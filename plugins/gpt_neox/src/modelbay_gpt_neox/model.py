"""GPT-NeoX: LayerNorm, rope on part of each head, and usually attention and MLP in parallel."""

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
from modelbay_gpt_neox.config import NeoXConfig


class Block(Module):
    def __init__(self, config: NeoXConfig) -> None:
        width = config.hidden_size
        self.input_layernorm = LayerNorm(width, config.norm_eps)
        self.attention = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.post_attention_layernorm = LayerNorm(width, config.norm_eps)
        self.mlp = MLP(width, config.intermediate_size, config.activation)
        self.parallel = config.parallel

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        attended = x + self.attention(self.input_layernorm(x), batch)
        return attended + self.mlp(self.post_attention_layernorm(x if self.parallel else attended))


class NeoX(LanguageModel):
    def __init__(self, config: NeoXConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
