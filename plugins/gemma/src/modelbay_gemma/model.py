"""Gemma: a decoder with scaled embeddings, GeGLU, and RMS norms that multiply by 1 + weight.

Gemma 2 adds a norm after attention and after the MLP, sliding-window layers and logit softcaps.
Gemma 3 replaces the attention softcap with QK norm, and may have a vision tower; attention within a
picture is bidirectional.
"""

from modelbay.layers import (
    Attention,
    Batch,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    RMSNorm,
    SiglipTower,
    Tensor,
    op,
    rowwise,
    spec,
)
from modelbay.plugin import Role
from modelbay_gemma.config import GemmaConfig


def _norm(config: GemmaConfig, width: int | None = None) -> RMSNorm:
    return RMSNorm(width or config.hidden_size, config.norm_eps, offset=1.0)


class Block(Module):
    def __init__(self, config: GemmaConfig, local: bool) -> None:
        head_norms = config.generation == 3
        self.input_layernorm = _norm(config)
        self.self_attn = Attention(
            config.hidden_size,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.local_rope if local else config.rope,
            window=config.window if local else None,
            scale=config.attention_scale,
            softcap=config.attention_softcap,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            q_norm=_norm(config, config.head_dim) if head_norms else None,
            k_norm=_norm(config, config.head_dim) if head_norms else None,
            both_ways=config.tower is not None,
        )
        self.post_attention_layernorm = _norm(config)
        self.mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class SandwichBlock(Block):
    """The block of Gemma 2 and 3, with a norm before and after both attention and the MLP."""

    def __init__(self, config: GemmaConfig, local: bool) -> None:
        super().__init__(config, local)
        self.pre_feedforward_layernorm = _norm(config)
        self.post_feedforward_layernorm = _norm(config)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), batch))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class Gemma(LanguageModel):
    def __init__(self, config: GemmaConfig) -> None:
        block = Block if config.generation == 1 else SandwichBlock
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([block(config, local) for local in config.local_layers])
        self.norm = _norm(config)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
        self.embedding_scale, self.softcap = config.hidden_size**0.5, config.logit_softcap
        self.vision_tower = SiglipTower(config.tower) if config.tower else None
        if tower := config.tower:
            self.picture_norm = RMSNorm(tower.width, tower.norm_eps, offset=1.0)
            self.picture_projection = Linear(tower.width, config.hidden_size, role=Role.VISION)

    def picture_inputs(self) -> dict[str, spec.Tensor]:
        return self.vision_tower.inputs() if self.vision_tower else {}

    def embed_picture(self, **arrays: Tensor) -> Tensor:
        assert self.vision_tower is not None
        pooled = rowwise(lambda patches: patches.mean(0), self.vision_tower(**arrays))
        return self.picture_projection(self.picture_norm(pooled))

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.embed_tokens(tokens) * self.embedding_scale

    def head(self, x: Tensor) -> Tensor:
        logits = self.lm_head(x)
        return op.tanh(logits / self.softcap) * self.softcap if self.softcap else logits
