"""Qwen: Llama's decoder with biased (2) or normalized (3) queries and keys, and perhaps experts."""

from collections.abc import Mapping
from typing import Any

from modelbay.layers import (
    Attention,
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
    op,
    spec,
)
from modelbay.plugin import Role
from modelbay_qwen.config import Mixture, QwenConfig


class SparseMLP(Experts):
    """The chosen experts, and in Qwen2 a shared one behind a gate of its own."""

    def __init__(self, width: int, activation: str, mixture: Mixture) -> None:
        super().__init__(
            width,
            mixture.inner,
            activation,
            count=mixture.count,
            chosen=mixture.chosen,
            renormalize=mixture.renormalize,
        )
        self.shared_expert = None
        if mixture.shared_inner:
            self.shared_expert = GatedMLP(width, mixture.shared_inner, activation)
            self.shared_expert_gate = Linear(width, 1, role=Role.ROUTER)

    def forward(self, x: Tensor) -> Tensor:
        routed = super().forward(x)
        if self.shared_expert is None:
            return routed
        return routed + op.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class Block(Module):
    def __init__(self, config: QwenConfig, layer: int) -> None:
        width, eps = config.hidden_size, config.norm_eps
        self.input_layernorm = RMSNorm(width, eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            window=config.windows[layer],
            qkv_bias=config.qkv_bias,
            output_bias=config.output_bias,
            q_norm=RMSNorm(config.head_dim, eps) if config.head_norms else None,
            k_norm=RMSNorm(config.head_dim, eps) if config.head_norms else None,
        )
        self.post_attention_layernorm = RMSNorm(width, eps)
        has_features = config.tower is not None and layer < len(config.tower.deep_layers)
        self.features = f"deep_{layer}" if has_features else None
        self.mlp: Module
        if config.mixture and layer in config.mixture.layers:
            self.mlp = SparseMLP(width, config.activation, config.mixture)
        else:
            self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        x = x + self.mlp(self.post_attention_layernorm(x))
        return x + batch.streams[self.features] if self.features else x


class Qwen(LanguageModel):
    def __init__(self, config: QwenConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
        self.visual = GridTower(config.tower, config.hidden_size) if config.tower else None

    def picture_inputs(self) -> Mapping[str, spec.Tensor | Patches]:
        return self.visual.inputs() if self.visual else {}

    def embed_picture(self, **arrays: Any) -> Mapping[str, Tensor]:
        assert self.visual is not None
        return self.visual(**arrays)
