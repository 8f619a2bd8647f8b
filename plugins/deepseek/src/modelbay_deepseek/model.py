"""DeepSeek-V2 and V3: multi-head latent attention, and both routed and shared experts."""

from modelbay.layers import (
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
from modelbay_deepseek.config import DeepSeekConfig


class SparseMLP(Module):
    def __init__(self, config: DeepSeekConfig) -> None:
        width, inner, activation = config.hidden_size, config.expert_size, config.activation
        self.gate = GroupedRouter(width, config.routing)
        self.experts = ExpertMLPs(width, inner, activation, count=config.routing.count)
        shared = config.shared_experts * inner
        self.shared_experts = GatedMLP(width, shared, activation) if shared else None

    def forward(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.gate(x))
        return routed + self.shared_experts(x) if self.shared_experts else routed


class Block(Module):
    def __init__(self, config: DeepSeekConfig, layer: int) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = LatentAttention(width, config.latent)
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp: Module
        if layer < config.dense_layers:
            self.mlp = GatedMLP(width, config.intermediate_size, config.activation)
        else:
            self.mlp = SparseMLP(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class DeepSeek(LanguageModel):
    def __init__(self, config: DeepSeekConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
