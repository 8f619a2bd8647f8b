"""Idefics3: a SigLIP tower, a pixel shuffle and a linear projection into Llama's decoder."""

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
    spec,
)
from modelbay.plugin import Role
from modelbay_idefics3.config import Idefics3Config


class Block(Module):
    def __init__(self, config: Idefics3Config) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
        )
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Idefics3(LanguageModel):
    def __init__(self, config: Idefics3Config) -> None:
        width, tower = config.hidden_size, config.tower
        self.tower = SiglipTower(tower)
        self.projection = Linear(tower.merge**2 * tower.width, width, role=Role.VISION)
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(width, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(width, config.vocab_size, tied_to=tied_to)

    def picture_inputs(self) -> dict[str, spec.Tensor]:
        return self.tower.inputs()

    def embed_picture(self, **arrays: Tensor) -> Tensor:
        return self.projection(self.tower(**arrays).reshape(-1, self.projection.inputs))
