"""Qwen3.5: mostly gated delta layers, with gated attention every few, and optional experts."""

from collections.abc import Mapping

from modelbay.layers import (
    Batch,
    Embedding,
    Experts,
    GatedMLP,
    GridTower,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Patches,
    RMSNorm,
    Tensor,
    attend,
    op,
    rotate,
    spec,
)
from modelbay.plugin import Role
from modelbay_qwen3_5.config import MoeConfig, Qwen35Config
from modelbay_qwen3_5.delta import GatedDeltaNet


def zero_centred_norm(width: int, config: Qwen35Config) -> RMSNorm:
    """An RMS norm that multiplies by 1 + weight."""
    return RMSNorm(width, config.norm_eps, offset=1)


class GatedAttention(Module):
    """`qkv_proj` holds the queries, a gate for each, the keys, and the values."""

    def __init__(self, config: Qwen35Config) -> None:
        width, size, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.config = config
        self.qkv_proj = Linear(width, 2 * (config.heads + config.kv_heads) * size, bias=bias)
        self.q_norm = zero_centred_norm(size, config)
        self.k_norm = zero_centred_norm(size, config)
        self.o_proj = Linear(config.heads * size, width, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config, heads = self.config, self.config.heads
        parts = self.qkv_proj(x).reshape(batch.tokens, -1, config.head_dim)
        q, gate, k, v = op.split(parts, [heads, 2 * heads, 2 * heads + config.kv_heads], axis=1)
        q = rotate(self.q_norm(q), config.rope, batch)
        k = rotate(self.k_norm(k), config.rope, batch)
        y = attend(q, k, v, batch) * op.sigmoid(gate)
        return self.o_proj(y.reshape(batch.tokens, -1))


class SparseMLP(Experts):
    """The routed experts, plus a shared expert with its own sigmoid gate."""

    def __init__(self, width: int, activation: str, mixture: MoeConfig) -> None:
        super().__init__(
            width,
            mixture.inner,
            activation,
            count=mixture.count,
            chosen=mixture.chosen,
            renormalize=mixture.renormalize,
        )
        self.shared_expert = GatedMLP(width, mixture.shared_inner, activation)
        self.shared_expert_gate = Linear(width, 1, role=Role.ROUTER)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + op.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class Block(Module):
    def __init__(self, config: Qwen35Config, layer: int) -> None:
        width, self.attends = config.hidden_size, layer in config.attention_layers
        self.input_layernorm = zero_centred_norm(width, config)
        if self.attends:
            self.self_attn = GatedAttention(config)
        else:
            self.linear_attn = GatedDeltaNet(config)
        self.post_attention_layernorm = zero_centred_norm(width, config)
        self.mlp: Module
        if config.mixture and layer in config.mixture.layers:
            self.mlp = SparseMLP(width, config.activation, config.mixture)
        else:
            self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mixer = self.self_attn if self.attends else self.linear_attn
        x = x + mixer(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Qwen35(LanguageModel):
    def __init__(self, config: Qwen35Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = zero_centred_norm(config.hidden_size, config)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
        self.visual = GridTower(config.tower, config.hidden_size) if config.tower else None

    def picture_inputs(self) -> Mapping[str, spec.Tensor | Patches]:
        return self.visual.inputs() if self.visual else {}

    def embed_picture(self, **arrays: Tensor | Batch) -> Mapping[str, Tensor]:
        assert self.visual is not None
        return self.visual(**arrays)
