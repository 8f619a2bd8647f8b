"""gpt-oss: attention with sinks, and experts whose activation is clamped."""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    ExpertMLPs,
    Formula,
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
from modelbay_gpt_oss.config import GptOssConfig


class AttentionWithSinks(Attention):
    def __init__(self, config: GptOssConfig, window: int | None) -> None:
        super().__init__(
            config.hidden_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            window=window,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        self.sinks = Parameter((config.heads,), "float32")


class SparseMLP(Module):
    def __init__(self, config: GptOssConfig) -> None:
        width, inner, limit = config.hidden_size, config.intermediate_size, config.activation_limit

        def clamped(gate: Formula, up: Formula) -> Formula:
            gate, up = gate.minimum(limit), up.minimum(limit).maximum(-limit)
            return (up + 1) * gate * (gate * config.gate_sharpness).sigmoid()

        self.chosen = config.chosen
        self.router = Linear(width, config.experts, bias=True, role=Role.ROUTER)
        self.experts = ExpertMLPs(width, inner, clamped, count=config.experts, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        ids = top_k(logits, self.chosen)
        return self.experts(x, ids, op.softmax(gather(logits, ids)))


class Block(Module):
    def __init__(self, config: GptOssConfig, layer: int) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.self_attn = AttentionWithSinks(config, config.windows[layer])
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = SparseMLP(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch, sinks=self.self_attn.sinks)
        return x + self.mlp(self.post_attention_layernorm(x))


class GptOss(LanguageModel):
    def __init__(self, config: GptOssConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
