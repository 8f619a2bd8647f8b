"""Qwen: Llama's decoder with QKV biases (Qwen2) or QK norm (Qwen3), and optional experts."""

from collections.abc import Mapping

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
from modelbay_qwen.config import MoeConfig, QwenConfig


class SparseMLP(Experts):
    """The routed experts, plus in Qwen2 a shared expert with its own sigmoid gate."""

    def __init__(self, width: int, activation: str, mixture: MoeConfig) -> None:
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
        # Qwen3-VL's DeepStack: the first blocks add features from the tower's inner layers.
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

    def embed_picture(self, **arrays: Tensor | Batch) -> Mapping[str, Tensor]:
        assert self.visual is not None
        return self.visual(**arrays)
