"""Mixtral: Mistral's decoder with a mixture of experts in place of each MLP."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    Experts,
    Head,
    LanguageModel,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
)
from modelbay_mixtral.config import MixtralConfig


class Block(Module):
    def __init__(self, config: MixtralConfig) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            window=config.window,
        )
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = Experts(
            width,
            config.intermediate_size,
            config.activation,
            count=config.experts,
            chosen=config.chosen_experts,
            renormalize=True,
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Mixtral(LanguageModel):
    def __init__(self, config: MixtralConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
