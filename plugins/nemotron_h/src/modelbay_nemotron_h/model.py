"""Nemotron-H: each layer is one mixer, which is Mamba-2, attention, an MLP or experts."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    ExpertMLPs,
    GroupedRouter,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    RMSNorm,
    StateSpace,
    Tensor,
)
from modelbay.plugin import Routing
from modelbay_nemotron_h.config import ATTENTION, EXPERTS, MAMBA, NemotronHConfig


class DenseMLP(Module):
    def __init__(self, config: NemotronHConfig, inner: int) -> None:
        width, bias = config.hidden_size, config.mlp_bias
        self.up_proj = Linear(width, inner, bias=bias, activation=config.activation)
        self.down_proj = Linear(inner, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x))


class SparseMLP(Module):
    def __init__(self, config: NemotronHConfig, routing: Routing) -> None:
        width, latent, inner = config.hidden_size, config.latent_size, config.expert_size
        self.gate = GroupedRouter(width, routing)
        self.fc1_latent_proj = Linear(width, latent, bias=config.mlp_bias) if latent else None
        self.experts = ExpertMLPs(
            latent or width, inner, config.activation, count=routing.count, gated=False
        )
        self.fc2_latent_proj = Linear(latent, width, bias=config.mlp_bias) if latent else None
        self.shared_experts = DenseMLP(config, config.shared_size)

    def forward(self, x: Tensor) -> Tensor:
        y = self.experts(self.fc1_latent_proj(x) if self.fc1_latent_proj else x, *self.gate(x))
        return (self.fc2_latent_proj(y) if self.fc2_latent_proj else y) + self.shared_experts(x)


class Block(Module):
    def __init__(self, config: NemotronHConfig, layer: int) -> None:
        width, kind = config.hidden_size, config.pattern[layer]
        self.norm, self.mixes_tokens = RMSNorm(width, config.norm_eps), kind in (MAMBA, ATTENTION)
        self.mixer: Module
        if kind == MAMBA:
            self.mixer = StateSpace(width, config.mamba, config.norm_eps)
        elif kind == ATTENTION:
            self.mixer = Attention(
                width,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                rope=None,
            )
        elif kind == EXPERTS and config.routing:
            self.mixer = SparseMLP(config, config.routing)
        else:
            self.mixer = DenseMLP(config, config.intermediate_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        normed = self.norm(x)
        return x + (self.mixer(normed, batch) if self.mixes_tokens else self.mixer(normed))


class NemotronH(LanguageModel):
    def __init__(self, config: NemotronHConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
