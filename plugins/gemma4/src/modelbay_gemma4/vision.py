"""Gemma 4's vision tower: blocks like the decoder's, with a 2-D rope and clamped linear layers."""

from modelbay.layers import (
    Batch,
    Formula,
    Linear,
    Module,
    ModuleList,
    Parameter,
    Patches,
    RMSNorm,
    Tensor,
    attend,
    op,
    rotate,
    rowwise,
    spec,
)
from modelbay.plugin import Role
from modelbay_gemma4.tower import BOUNDS, TowerConfig


class ClippedLinear(Module):
    def __init__(self, tower: TowerConfig, inputs: int, outputs: int) -> None:
        self.linear, self.clipped = Linear(inputs, outputs, role=Role.VISION), tower.clipped
        for bound in BOUNDS if tower.clipped else ():
            setattr(self, bound, Parameter((1,), "float32"))

    def forward(self, x: Tensor) -> Tensor:
        if not self.clipped:
            return self.linear(x)
        x = self.linear(op.minimum(op.maximum(x, self.input_min), self.input_max))
        return op.minimum(op.maximum(x, self.output_min), self.output_max)


class Attention(Module):
    def __init__(self, tower: TowerConfig) -> None:
        self.tower = tower
        width = tower.sizes.width
        size = tower.head_dim
        eps = tower.sizes.norm_eps
        self.q_proj = ClippedLinear(tower, width, tower.sizes.heads * size)
        self.k_proj = ClippedLinear(tower, width, tower.kv_heads * size)
        self.v_proj = ClippedLinear(tower, width, tower.kv_heads * size)
        self.o_proj = ClippedLinear(tower, tower.sizes.heads * size, width)
        self.q_norm, self.k_norm = RMSNorm(size, eps), RMSNorm(size, eps)
        self.v_norm = RMSNorm(size, eps, weight=False)

    def forward(self, x: Tensor, patches: Batch) -> Tensor:
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (each(x).reshape(patches.tokens, -1, self.tower.head_dim) for each in projections)
        q, k = self.apply_rope(self.q_norm(q), patches), self.apply_rope(self.k_norm(k), patches)
        y = attend(q, k, self.v_norm(v), None, scale=1.0)
        return self.o_proj(y.reshape(patches.tokens, -1))

    def apply_rope(self, x: Tensor, patches: Batch) -> Tensor:
        """transformers rotates each half of a head separately, by one axis. Swapping the middle
        quarters gives the usual rope pairing, and changes no attention score."""

        def swapped(heads: Formula) -> Formula:
            size = self.tower.head_dim // 4
            return Formula.concat([heads[:, n * size : (n + 1) * size] for n in (0, 2, 1, 3)])

        return rotate(rowwise(swapped, x), self.tower.rope, patches)


class MLP(Module):
    """A gated MLP. Each projection has its own clamp, so gate and up cannot be fused."""

    def __init__(self, tower: TowerConfig) -> None:
        width, inner, self.activation = tower.sizes.width, tower.sizes.inner, tower.sizes.activation
        self.gate_proj, self.up_proj = (ClippedLinear(tower, width, inner) for _ in range(2))
        self.down_proj = ClippedLinear(tower, inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gate = rowwise(lambda row: row.activate(self.activation), self.gate_proj(x))
        return self.down_proj(gate * self.up_proj(x))


class Block(Module):
    def __init__(self, tower: TowerConfig) -> None:
        def norm() -> RMSNorm:
            return RMSNorm(tower.sizes.width, tower.sizes.norm_eps)

        self.self_attn, self.mlp = Attention(tower), MLP(tower)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()

    def forward(self, x: Tensor, patches: Batch) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), patches))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class VisionTower(Module):
    def __init__(self, tower: TowerConfig, outputs: int) -> None:
        self.tower, sizes, width = tower, tower.sizes, tower.sizes.width
        self.input_proj = Linear(3 * sizes.patch_size**2, width, role=Role.VISION)
        self.position_embedding_table = Parameter((2 * tower.positions, width), "float32")
        self.layers = ModuleList([Block(tower) for _ in range(sizes.layers)])
        if tower.standardized:
            self.std_bias, self.std_scale = (Parameter((width,), "float32") for _ in range(2))
        self.norm = RMSNorm(width, sizes.norm_eps, weight=False)
        self.embedding_projection = Linear(width, outputs, role=Role.VISION)

    def inputs(self) -> dict[str, spec.Tensor | Patches]:
        return {
            "pixels": spec.Tensor(["patches", self.input_proj.inputs], "float32"),
            "patches": Patches("patches"),
            "entries": spec.Tensor(["patches", 2], "int32"),
        }

    def forward(self, pixels: Tensor, patches: Batch, entries: Tensor) -> Tensor:
        sizes, places = self.tower.sizes, op.take(self.position_embedding_table, entries, axis=0)
        x = self.input_proj(pixels) + op.sum(places, axis=1)
        for layer in self.layers:
            x = layer(x, patches)
        squares = x.reshape(-1, sizes.merge**2, sizes.width)
        x = rowwise(lambda square: square.mean(0) * sizes.width**0.5, squares)
        if self.tower.standardized:
            x = (x - self.std_bias) * self.std_scale
        return self.embedding_projection(self.norm(x))
