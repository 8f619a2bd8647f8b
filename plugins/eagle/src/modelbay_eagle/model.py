"""Draft heads. EAGLE predicts the target model's next final hidden state. EAGLE-3 reads the hidden
states of three layers, and has its own output layer."""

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
from modelbay_eagle.config import EagleConfig


class Attention(Module):
    """Llama's attention, except that its input may be wider than its output."""

    def __init__(self, config: EagleConfig, inputs: int) -> None:
        self.config, size = config, config.head_dim
        outputs = (config.heads + 2 * config.kv_heads) * size
        self.qkv_proj = Linear(inputs, outputs, bias=config.qkv_bias)
        self.o_proj = Linear(config.heads * size, config.hidden_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        qkv = self.qkv_proj(x).reshape(batch.tokens, -1, config.head_dim)
        q, k, v = op.split(qkv, [config.heads, config.heads + config.kv_heads], axis=1)
        y = attend(rotate(q, config.rope, batch), rotate(k, config.rope, batch), v, batch)
        return self.o_proj(y.reshape(batch.tokens, -1))


class Block(Module):
    def __init__(self, config: EagleConfig, layer: int) -> None:
        width, eps = config.hidden_size, config.norm_eps
        reads_token = config.third and layer == 0
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm = RMSNorm(width, eps) if config.third or layer else None
        self.hidden_norm = RMSNorm(width, eps) if reads_token else None
        self.self_attn = Attention(config, 2 * width if reads_token else width)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.hidden_norm and self.input_layernorm:
            normed = self.hidden_norm(x)
            seen = op.concat([self.input_layernorm(batch.streams["token"]), normed], 1)
            x = normed if self.norm_before_residual else x
        else:
            seen = self.input_layernorm(x) if self.input_layernorm else x
        x = x + self.self_attn(seen, batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Eagle(LanguageModel):
    def __init__(self, config: EagleConfig) -> None:
        width = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.fc = Linear(2 * width, width, bias=config.fc_bias)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.lm_head = Head(width, config.draft_vocab_size)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        before = batch.streams["features"] + batch.streams["fed_back"]
        return self.fc(op.concat([self.embed_tokens(tokens), before], 1))

    def finish(self, x: Tensor) -> Tensor:
        return x


class Eagle3(LanguageModel):
    def __init__(self, config: EagleConfig) -> None:
        width = config.hidden_size
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.fc = Linear(config.feature_size, width)
        self.layers = ModuleList([Block(config, layer) for layer in range(config.layers)])
        self.norm = RMSNorm(width, config.norm_eps)
        self.lm_head = Head(width, config.draft_vocab_size)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        batch.streams["token"] = self.embed_tokens(tokens)
        return self.fc(batch.streams["features"]) + batch.streams["fed_back"]

    def finish(self, x: Tensor) -> Tensor:
        return x  # The state is fed back without the final norm.

    def head(self, x: Tensor) -> Tensor:
        return self.lm_head(self.norm(x))
