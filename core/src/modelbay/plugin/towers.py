"""The sizes of a vision transformer (a tower), and the rules for CLIP's and SigLIP's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from modelbay.manifest.rope import Rope
from modelbay.plugin.config import Settings
from modelbay.plugin.mapping import Fuse, Ignore, Rename, Reorder, Reshape, Rule
from modelbay.plugin.pixels import cut_patches, patch_places

_DEEPEST_TOWER = 64
_MOST_PATCHES_A_SIDE = 256


@attrs.frozen(kw_only=True)
class TowerSizes:
    """The sizes of a vision transformer, for `TowerLayer` and `SiglipTower`."""

    width: int
    inner: int
    """The MLP's intermediate size."""
    heads: int
    layers: int
    patch_size: int
    activation: str
    norm_eps: float
    image_size: int = 0
    """The side in pixels of the square input; 0 if the tower takes any size."""
    merge: int = 1
    """Each square of `merge` by `merge` patches becomes one token."""

    @classmethod
    def read(cls, given: Settings, defaults: Mapping[str, object], **others: Any) -> Self:
        """Read a `vision_config` with transformers' usual keys. `others` set further fields."""
        own = {key: value for key, value in given.values.items() if value is not None}
        settings = Settings({**defaults, **own}, given.source)
        settings.require("num_channels", 3)
        sizes = cls(
            width=settings.size("hidden_size"),
            inner=settings.size("intermediate_size"),
            heads=settings.size("num_attention_heads"),
            layers=settings.size("num_hidden_layers"),
            patch_size=settings.size("patch_size"),
            activation=settings.activation("hidden_act", "gelu_pytorch_tanh"),
            norm_eps=settings.positive("layer_norm_eps", 1e-6),
            image_size=settings.size("image_size") if "image_size" in defaults else 0,
            **others,
        )
        if sizes.width % sizes.heads:
            raise settings.error("hidden_size", f"it must be a multiple of the {sizes.heads} heads")
        if sizes.image_size and not 0 < sizes.side <= _MOST_PATCHES_A_SIDE:
            raise settings.error("image_size", f"it must hold 1 to {_MOST_PATCHES_A_SIDE} patches")
        return sizes

    @property
    def side(self) -> int:
        """The input's side in patches, for a tower with a fixed `image_size`."""
        return self.image_size // self.patch_size

    def patches(self, values: np.ndarray) -> np.ndarray:
        """Cut float32 [3, image_size, image_size] into a `SiglipTower`'s input, a row per patch."""
        places = patch_places(self.side, self.side, self.merge)
        return cut_patches(values, self.patch_size, places).reshape(len(places), -1)


def axial_rope(head_dim: int, theta: float) -> Rope:
    """A 2-D rope: a patch's row rotates the first half of the pairs and its column the second half,
    with the same frequencies."""
    half = head_dim // 4
    speeds = [theta ** (-pair / half) for pair in range(half)]
    return Rope(dims=4 * half, theta=theta, frequencies=speeds * 2, axes=[0] * half + [1] * half)


def clip_rules(source: str, tower: str, *, width: int, layers: int) -> list[Rule]:
    """Map transformers' CLIP vision model, under `source`, to a `ClipTower` named `tower`.

    The tower keeps the first `layers` layers; later ones are left out. Put these rules first.
    """
    unused = "the features come from an earlier layer"
    return [
        *_square_tower_rules(source, tower, width),
        Rename(f"{tower}.pre_layrnorm", f"{tower}.pre_norm"),
        Ignore(f"{tower}.post_layernorm", because=unused),
        *(Ignore(f"{tower}.layers.{n}", because=unused) for n in range(layers, _DEEPEST_TOWER)),
    ]


def siglip_rules(source: str, tower: str, sizes: TowerSizes) -> list[Rule]:
    """Map transformers' SigLIP vision model, under `source`, to a `SiglipTower` named `tower`."""
    rows, columns, _ = patch_places(sizes.side, sizes.side, sizes.merge).T
    return [
        *_square_tower_rules(source, tower, sizes.width),
        Ignore(f"{tower}.head", because="a language model reads the patches, not their pool"),
        Reorder(f"{tower}.position_embedding", (rows * sizes.side + columns).tolist()),
    ]


def _square_tower_rules(source: str, tower: str, width: int) -> list[Rule]:
    return [
        Rename(source, tower),
        *(Rename(f"{tower}.{part}", tower) for part in ("vision_model", "encoder", "embeddings")),
        Rename(f"{tower}.position_embedding.weight", f"{tower}.position_embedding"),
        Reshape(f"{tower}.patch_embedding.weight", (width, -1)),
        Ignore(f"{tower}.position_ids", because="they only count upward"),
        Fuse(f"{tower}.layers.*.self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
    ]
