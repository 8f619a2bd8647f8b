"""Phi-3-vision: Phi-3's decoder, and a CLIP tower that encodes a global view and tiles."""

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
    Parameter,
    RMSNorm,
    Tensor,
    op,
    spec,
)
from modelbay.plugin import Role
from modelbay_phi3v.config import CROP, GRID, PATCH, Phi3VConfig, Tower


class PictureEmbedding(Module):
    """The publisher's HD transform. `row_end` and `tiles_end` are its `sub_GN` and `glb_GN`."""

    def __init__(self, tower: Tower, hidden_size: int) -> None:
        self.tower = ClipTower(
            tower.width,
            inner=tower.inner,
            heads=tower.heads,
            layers=tower.layers,
            image_size=CROP,
            patch_size=PATCH,
        )
        joined = 4 * tower.width
        self.row_end = Parameter((1, joined), "float32")
        self.tiles_end = Parameter((1, joined), "float32")
        self.projection = MLP(joined, hidden_size, "gelu", outputs=hidden_size, role=Role.VISION)

    def forward(self, pixels: Tensor, order: Tensor) -> Tensor:
        """`order` indexes a table of the two separators followed by the crops' features."""
        features = self.tower(pixels)
        rows, width = pixels.shape[0] * GRID, features.shape[1]
        blocks = features.reshape(rows, 2, GRID, 2 * width).permute_dims(0, 2, 1, 3)
        joined = blocks.reshape(rows * GRID, 4 * width)
        choices = op.concat([self.row_end, self.tiles_end, joined], dim=0)
        return self.projection(op.take(choices, order, axis=0))


class Block(Module):
    def __init__(self, config: Phi3VConfig) -> None:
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


class Phi3V(LanguageModel):
    def __init__(self, config: Phi3VConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.vision_embed_tokens = PictureEmbedding(config.tower, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def picture_inputs(self) -> dict[str, spec.Tensor]:
        return {
            "pixels": spec.Tensor(["crops", 3, CROP, CROP], "float32"),
            "order": spec.Tensor(["length"], "int32"),
        }

    def embed_picture(self, **arrays: Tensor) -> Tensor:
        return self.vision_embed_tokens(arrays["pixels"], arrays["order"])
