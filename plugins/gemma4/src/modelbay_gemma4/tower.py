"""The vision tower's settings, rules and preprocessing. Its layers are in `vision.py`."""

import math
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np

from modelbay.plugin import (
    PictureInput,
    Pixels,
    Rename,
    Reshape,
    Rope,
    Rule,
    Settings,
    TowerSizes,
    axial_rope,
    cut_patches,
    patch_places,
)

if TYPE_CHECKING:
    from PIL.Image import Image

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "patch_size": 16,
}
_BUDGETS = (70, 140, 280, 560, 1120)
"""The token budgets for a picture that the model was trained with."""
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
"""The parameters that clamp a `ClippedLinear`'s input and output."""


@attrs.frozen(kw_only=True)
class TowerConfig:
    sizes: TowerSizes
    kv_heads: int
    head_dim: int
    rope: Rope
    positions: int
    """The number of entries in each of the two position tables, for columns and for rows."""
    clipped: bool
    standardized: bool

    @classmethod
    def read(cls, settings: Settings) -> Self:
        sizes = TowerSizes.read(settings, _DEFAULTS, merge=settings.size("pooling_kernel_size", 3))
        kv_heads, head_dim = settings.size("num_key_value_heads", 12), settings.size("head_dim", 64)
        if sizes.heads % kv_heads:
            raise settings.error("num_key_value_heads", f"it must divide the {sizes.heads} heads")
        if head_dim % 4:
            raise settings.error("head_dim", "it must be a multiple of 4")
        rope = axial_rope(head_dim, settings.section("rope_parameters").positive("rope_theta", 100))
        return cls(
            sizes=attrs.evolve(
                sizes,
                activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
                norm_eps=settings.positive("rms_norm_eps", 1e-6),
            ),
            kv_heads=kv_heads,
            head_dim=head_dim,
            rope=attrs.evolve(rope, axes=rope.axes[::-1]),  # The column comes first.
            positions=settings.size("position_embedding_size", 10240),
            clipped=settings.flag("use_clipped_linears", False),
            standardized=settings.flag("standardize", False),
        )

    def rules(self) -> list[Rule]:
        return [
            Rename("vision_tower.encoder", "vision_tower"),
            Rename("vision_tower.patch_embedder", "vision_tower"),
            Rename("embed_vision", "vision_tower"),
            Reshape("position_embedding_table", (-1, self.sizes.width)),
            *(Reshape(bound, (1,)) for bound in BOUNDS),
        ]

    def prepare(self, image: "Image", settings: Settings, detail: str) -> PictureInput:
        """Resize a picture to fit a token budget, and cut it into patches."""
        plain = Settings({"do_normalize": False, **settings.values}, settings.source)
        pixels = Pixels.read(plain, "bicubic")
        patch = self.sizes.patch_size
        merge = self.sizes.merge
        settings.require("max_soft_tokens", *_BUDGETS)
        budgets = {"low": _BUDGETS[0], "high": _BUDGETS[-1]}
        budget = budgets.get(detail) or settings.size("max_soft_tokens", 280)
        columns, rows = (
            min(count, self.positions // merge)
            for count in _grid(image.size, budget, patch * merge)
        )
        values = pixels.values(pixels.resized(image, columns * patch * merge, rows * patch * merge))
        places = patch_places(rows * merge, columns * merge, merge)
        patches = cut_patches(2 * values - 1, patch, places).transpose(0, 2, 3, 1)
        entries = np.stack([places[:, 1], places[:, 0] + self.positions], 1)
        arrays = {"pixels": patches.reshape(len(places), -1), "patches": places, "entries": entries}
        return PictureInput(arrays, rows * columns)


def _grid(size: tuple[int, int], budget: int, unit: int) -> tuple[int, int]:
    """The largest grid of `unit`-pixel cells within the budget that keeps the aspect ratio."""
    width, height = size
    factor = math.sqrt(budget * unit**2 / (width * height))
    columns, rows = (math.floor(factor * side / unit) for side in size)
    if not rows:
        return min(width // height, budget), 1
    return (columns, rows) if columns else (1, min(height // width, budget))
