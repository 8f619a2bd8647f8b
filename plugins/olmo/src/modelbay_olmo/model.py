"""OLMo 2 and 3: a decoder with a norm after attention and after the MLP, and none before."""

from modelbay.layers import (
    Batch,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
    attend,
    op,
    rotate,
)
from modelbay_olmo.config import OlmoConfig


class Attention(Module):
    """Attention whose QK norm spans all heads at once, and not each head separately."""

    def __init__(self, config: OlmoConfig, slides: bool) -> None:
        self.size, width, bias = config.head_dim, config.hidden_size, config.attention_bias
        queries, keys = config.heads * self.size, config.kv_heads * self.size
        self.cuts = [queries, queries + keys]
        self.qkv_proj = Linear(width, queries + 2 * keys, bias=bias)
        self.q_norm, self.k_norm = RMSNorm(queries, config.norm_eps), RMSNorm(keys, config.norm_eps)
        self.o_proj = Linear(queries, width, bias=bias)
        self.rope = config.sliding_rope if slides else config.rope
        self.window = config.window if slides else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = op.split(self.qkv_proj(x), self.cuts, axis=1)
        parts = self.q_norm(q), self.k_norm(k), v
        q, k, v = (each.reshape(batch.tokens, -1, self.size) for each in parts)
        q, k = rotate(q, self.rope, batch), rotate(k, self.rope, batch)
        return self.o_proj(attend(q, k, v, batch, window=self.window).reshape(batch.tokens, -1))


class Block(Module):
    def __init__(self, config: OlmoConfig, layer: int) -> None:
        width = config.hidden_size
        self.self_attn = Attention(config, layer in config.sliding_layers)
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)
        self.post_feedforward_layernorm = RMSNorm(width, config.norm_eps)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(x, batch))
        return x + self.post_feedforward_layernorm(self.mlp(x))


class Olmo(LanguageModel):
    def __init__(self, config: OlmoConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
