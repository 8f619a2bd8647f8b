"""Ministral 3: Llama's decoder with Llama 4's query scaling by position, and Pixtral's tower."""

from modelbay.layers import (
    MLP,
    Batch,
    Embedding,
    Formula,
    GatedMLP,
    Head,
    LanguageModel,
    Linear,
    Module,
    ModuleList,
    Patches,
    RMSNorm,
    Tensor,
    TowerLayer,
    attend,
    op,
    rotate,
    rowwise,
    spec,
)
from modelbay.plugin import Role
from modelbay_mistral3.config import Mistral3Config
from modelbay_mistral3.tower import TowerConfig


class Attention(Module):
    def __init__(self, config: Mistral3Config) -> None:
        self.config, width, size = config, config.hidden_size, config.head_dim
        self.qkv_proj = Linear(width, (config.heads + 2 * config.kv_heads) * size)
        self.o_proj = Linear(config.heads * size, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        config = self.config
        qkv = self.qkv_proj(x).reshape(batch.tokens, -1, config.head_dim)
        q, k, v = op.split(qkv, [config.heads, config.heads + config.kv_heads], axis=1)
        q, k = rotate(q, config.rope, batch), rotate(k, config.rope, batch)
        if config.query_growth:
            q = rowwise(self.scale_queries, q, batch.positions)
        return self.o_proj(attend(q, k, v, batch, window=config.window).reshape(batch.tokens, -1))

    def scale_queries(self, q: Formula, position: Formula) -> Formula:
        # Adding 0.5 keeps the division's rounding error from crossing a whole number.
        periods = ((position + 0.5) / self.config.growth_period).floor()
        return q * (1 + self.config.query_growth * (1 + periods).log())


class Block(Module):
    def __init__(self, config: Mistral3Config) -> None:
        width = config.hidden_size
        self.input_layernorm = RMSNorm(width, config.norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(width, config.norm_eps)
        self.mlp = GatedMLP(width, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        return x + self.mlp(self.post_attention_layernorm(x))


class Pixtral(Module):
    def __init__(self, tower: TowerConfig, config: Mistral3Config) -> None:
        sizes, width = tower.sizes, tower.sizes.width
        self.patch_conv = Linear(3 * sizes.patch_size**2, width, role=Role.VISION)
        self.ln_pre = RMSNorm(width, sizes.norm_eps)
        self.layers = ModuleList(
            [
                TowerLayer(sizes, gated=True, bias=False, rope=tower.rope)
                for _ in range(sizes.layers)
            ]
        )
        self.norm = RMSNorm(width, config.norm_eps)
        self.merger = Linear(sizes.merge**2 * width, width, role=Role.VISION)
        self.projector = MLP(
            width,
            config.hidden_size,
            tower.projector_activation,
            bias=tower.projector_bias,
            outputs=config.hidden_size,
            role=Role.VISION,
        )

    def forward(self, pixels: Tensor, patches: Batch) -> Tensor:
        x = self.ln_pre(self.patch_conv(pixels))
        for layer in self.layers:
            x = layer(x, patches)
        return self.projector(self.merger(self.norm(x).reshape(-1, self.merger.inputs)))


class Mistral3(LanguageModel):
    def __init__(self, config: Mistral3Config) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)
        self.vision_tower = Pixtral(config.tower, config) if config.tower else None

    def picture_inputs(self) -> dict[str, spec.Tensor | Patches]:
        if self.vision_tower is None:
            return {}
        pixels = spec.Tensor(["patches", self.vision_tower.patch_conv.inputs], "float32")
        return {"pixels": pixels, "patches": Patches("patches")}

    def embed_picture(self, **arrays: Tensor | Batch) -> Tensor:
        assert self.vision_tower is not None
        return self.vision_tower(**arrays)
