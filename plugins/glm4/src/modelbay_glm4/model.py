"""GLM-4-0414, with four norms in a block, and the later models with experts."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    ExpertMLPs,
    GatedMLP,
    GroupedRouter,
    Head,
    LanguageModel,
    LatentAttention,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
)
from modelbay.plugin import Routing
from modelbay_glm4.config import Glm4Config


class SparseMLP(Module):
    def __init__(self, config: Glm4Config, routing: Routing) -> None:
        width, inner, activation = config.hidden_size, config.expert_size, config.activation
        self.gate = GroupedRouter(width, routing)
        self.experts = ExpertMLPs(width, inner, activation, count=routing.count)
        shared = config.shared_experts * inner
        self.shared_experts = GatedMLP(width, shared, activation) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.gate(x))
        return routed + self.shared_experts(x) if self.shared_experts else routed


def attention(config: Glm4Config) -> Module:
    if config.latent:
        return LatentAttention(config.hidden_size, config.latent)
    return Attention(
        config.hidden_size,
        heads=config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rope=config.rope,
        qkv_bias=config.qkv_bias,
        q_norm=RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None,
        k_norm=RMSNorm(config.head_dim, config.norm_eps) if config.qk_norm else None,
    )


class Block(Module):
    def __init__(self, config: Glm4Config, layer: int) -> None:
        width, eps = config.hidden_size, config.norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = attention(config)
        self.post_self_attn_layernorm = None if config.routing else RMSNorm(width, eps)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp: Module
        if config.routing and layer in config.sparse_layers:
            self.mlp = SparseMLP(config, config.routing)
        else:
            self.mlp = GatedMLP(width, config.intermediate_size, config.activation)
        self.post_mlp_layernorm = None if config.routing else RMSNorm(width, eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        y = self.self_attn(self.input_layernorm(x), batch)
        x = x + (self.post_self_attn_layernorm(y) if self.post_self_attn_layernorm else y)
        y = self.mlp(self.post_attention_layernorm(x))
        return x + (self.post_mlp_layernorm(y) if self.post_mlp_layernorm else y)


class Glm4(LanguageModel):
    def __init__(self, config: Glm4Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
