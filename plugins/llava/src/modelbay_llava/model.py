"""LLaVA: a CLIP tower, and an MLP that projects its patches into Llama's decoder."""

from modelbay.layers import (
    MLP,
    Attention,
    Batch,
    ClipTower,
    Embedding,
    GatedMLP,
    Head,
    LanguageModel,
    Module,
    ModuleList,
    RMSNorm,
    Tensor,
    spec,
)
from modelbay.plugin import Role
from modelbay_llava.config import LlavaConfig


class Block(Module):
    def __init__(self, config: LlavaConfig) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(
            width,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            rope=config.rope,
            window=config.window,
        )
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llava(LanguageModel):
    def __init__(self, config: LlavaConfig) -> None:
        width, tower = config.hidden_size, config.tower
        self.image_size = tower.image_size
        self.tower = ClipTower(
            tower.width,
            inner=tower.inner,
            heads=tower.heads,
            layers=tower.layers,
            image_size=tower.image_size,
            patch_size=tower.patch_size,
            activation=tower.activation,
            eps=tower.norm_eps,
        )
        self.projector = MLP(
            tower.width,
            width,
            config.projector_activation,
            bias=config.projector_bias,
            outputs=width,
            role=Role.VISION,
        )
        self.embed_tokens = Embedding(config.vocab_size, width)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(width, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(width, config.vocab_size, tied_to=tied_to)

    def picture_inputs(self) -> dict[str, spec.Tensor]:
        return {"pixels": spec.Tensor([1, 3, self.image_size, self.image_size], "float32")}

    def embed_picture(self, **arrays: Tensor) -> Tensor:
        return self.projector(self.tower(arrays["pixels"]))
