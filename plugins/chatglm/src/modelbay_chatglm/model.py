"""GLM: a pre-norm decoder with grouped-query attention, SwiGLU, and rope on half of each head."""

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
    RMSNorm,
    Tensor,
)
from modelbay_chatglm.config import GLMConfig


def _norm(config: GLMConfig) -> Module:
    return (RMSNorm if config.rms_norm else LayerNorm)(config.hidden_size, config.norm_eps)


class Block(Module):
    def __init__(self, config: GLMConfig) -> None:
        width, bias = config.hidden_size, config.linear_bias
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            qkv_bias=config.qkv_bias,
            output_bias=bias,
        )
        self.post_attention_layernorm = _norm(config)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation, bias=bias)
        self.residual_after_norm = config.residual_after_norm

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.input_layernorm(x)
        x = (normed if self.residual_after_norm else x) + self.self_attn(normed, batch)
        normed = self.post_attention_layernorm(x)
        return (normed if self.residual_after_norm else x) + self.mlp(normed)


class GLM(LanguageModel):
    def __init__(self, config: GLMConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = _norm(config) if config.final_norm else None
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def finish(self, x: Tensor) -> Tensor:
        return self.norm(x) if self.norm else x
