"""GPT-2: a pre-norm decoder with LayerNorm, learned positions and biases throughout."""

from modelbay.layers import (
    MLP,
    Attention,
    Batch,
    Embedding,
    Head,
    LanguageModel,
    LayerNorm,
    Module,
    ModuleList,
    Tensor,
)
from modelbay_gpt2.config import GPT2Config


class Block(Module):
    def __init__(self, config: GPT2Config, depth: int) -> None:
        width = config.hidden_size
        self.ln_1 = LayerNorm(width, config.norm_eps)
        self.attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=None,
            scale=config.attention_scale / (depth if config.scale_by_depth else 1),
            qkv_bias=True,
            output_bias=True,
        )
        self.ln_2 = LayerNorm(width, config.norm_eps)
        self.mlp = MLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attn(self.ln_1(x), batch)
        return x + self.mlp(self.ln_2(x))


class GPT2(LanguageModel):
    def __init__(self, config: GPT2Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.wpe = Embedding(config.context_length, config.hidden_size)
        self.layers = ModuleList([Block(config, layer + 1) for layer in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.embed_tokens(tokens) + self.wpe(batch.positions)
