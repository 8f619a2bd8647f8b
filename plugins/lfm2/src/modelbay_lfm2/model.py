"""LFM2: mostly gated short convolutions, with attention in some layers, and optional experts."""

from modelbay.layers import (
    Attention,
    Batch,
    CausalConv,
    Embedding,
    ExpertMLPs,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Parameter,
    RMSNorm,
    Tensor,
    gather,
    op,
    top_k,
)
from modelbay.plugin import Role
from modelbay_lfm2.config import Lfm2Config, MoeConfig


class ShortConv(Module):
    """A convolution over the last few tokens, with a gate before it and a gate after it."""

    def __init__(self, width: int, size: int, bias: bool) -> None:
        self.in_proj = Linear(width, 3 * width, bias=bias)
        self.conv = CausalConv(width, size, bias=bias)
        self.out_proj = Linear(width, width, bias=bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        b, c, x = op.split(self.in_proj(x), 3, axis=1)
        return self.out_proj(c * self.conv(b * x, batch))


class SparseMLP(Module):
    """Experts with a sigmoid router. Its bias affects which are chosen, but not their weights."""

    def __init__(self, width: int, mixture: MoeConfig) -> None:
        self.mixture = mixture
        self.gate = Linear(width, mixture.count, role=Role.ROUTER)
        self.expert_bias = Parameter((mixture.count,), "float32") if mixture.biased else None
        self.experts = ExpertMLPs(width, mixture.inner, "silu", count=mixture.count)

    def forward(self, x: Tensor) -> Tensor:
        mixture, scores = self.mixture, op.sigmoid(self.gate(x))
        ids = top_k(scores + self.expert_bias if mixture.biased else scores, mixture.chosen)
        weights = gather(scores, ids)
        if mixture.renormalize:
            weights = weights / (op.sum(weights, axis=1, keepdims=True) + 1e-6)
        return self.experts(x, ids, weights * mixture.scale)


class Block(Module):
    def __init__(self, config: Lfm2Config, layer: int) -> None:
        width, eps = config.hidden_size, config.norm_eps
        self.attends = layer in config.attention_layers
        self.operator_norm = RMSNorm(width, eps)
        if self.attends:
            self.self_attn = Attention(
                width,
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=config.head_dim,
                rope=config.rope,
                q_norm=RMSNorm(config.head_dim, eps),
                k_norm=RMSNorm(config.head_dim, eps),
            )
        else:
            self.conv = ShortConv(width, config.conv_size, config.conv_bias)
        self.ffn_norm = RMSNorm(width, eps)
        self.feed_forward: Module
        if config.mixture and layer >= config.mixture.first_layer:
            self.feed_forward = SparseMLP(width, config.mixture)
        else:
            self.feed_forward = GatedMLP(width, config.intermediate_size, "silu")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        mixer = self.self_attn if self.attends else self.conv
        x = x + mixer(self.operator_norm(x), batch)
        return x + self.feed_forward(self.ffn_norm(x))


class Lfm2(LanguageModel):
    def __init__(self, config: Lfm2Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
