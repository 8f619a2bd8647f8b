from modelbay.layers import (
    Attention,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    Module,
    ModuleList,
    Parameter,
    RMSNorm,
    op,
)


class OwnNorm(Module):
    """RMSNorm from TVM's operators."""

    def __init__(self, width, eps):
        self.weight, self.width, self.eps = Parameter([width], "float32"), width, eps

    def forward(self, x):
        mean = op.sum(x * x, axis=-1, keepdims=True) / self.width
        return x / op.sqrt(mean + self.eps) * self.weight


class Block(Module):
    def __init__(self, config):
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.self_attn = Attention(
            config.hidden_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            q_norm=RMSNorm(config.head_dim, config.eps),
            k_norm=RMSNorm(config.head_dim, config.eps),
        )
        self.post_attention_layernorm = OwnNorm(config.hidden_size, config.eps)
        self.mlp = GatedMLP(config.hidden_size, config.inner, config.activation)

    def forward(self, x, batch):
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Frozen(LanguageModel):
    def __init__(self, config):
        self.table = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.eps)
        tied_to = self.table if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def embed(self, tokens, batch):
        return self.table(tokens)
