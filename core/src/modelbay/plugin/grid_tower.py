"""A vision tower for pictures of any size, as in Qwen-VL: settings, rules and preprocessing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from modelbay.errors import RequestError
from modelbay.plugin.config import Settings
from modelbay.plugin.mapping import Rename, Reshape, Rule
from modelbay.plugin.pictures import PictureInput, Placement
from modelbay.plugin.pixels import Pixels, cut_patches, patch_places
from modelbay.plugin.towers import TowerSizes

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_TOKENS = {"low": 256, "auto": 1280, "high": 16384}
"""A picture's token limit by the request's `detail`. Attention time grows with its square."""
_MAX_ASPECT_RATIO = 200


@attrs.frozen(kw_only=True)
class GridSizes(TowerSizes):
    """The sizes of a `GridTower`, a vision tower that takes pictures at their native resolution."""

    frames: int
    """A patch's depth in video frames. A picture is repeated to fill them."""
    theta: float
    """The base of the tower's rope."""
    table_side: int = 0
    """The side of the learned position table, which is interpolated to each picture; 0 if none."""
    deep_layers: tuple[int, ...] = ()
    """The layers whose outputs also become features for the decoder's first blocks (DeepStack)."""
    window: int = 0
    """The side of an attention window in tokens; 0 without windows."""
    whole_layers: tuple[int, ...] = ()
    """With windows, the layers that attend over the whole picture."""
    gated: bool = False
    """Whether the tower has gated MLPs and RMS norms."""
    patch_bias: bool = True

    @classmethod
    def read(cls, given: Settings, defaults: Mapping[str, object], **others: Any) -> Self:
        """Read a `vision_config` with keys such as `depth`, `num_heads` and
        `spatial_merge_size`."""
        settings = Settings({**defaults, **given.values}, given.source)
        for key in ("in_channels", "in_chans"):
            settings.require(key, 3)
        rope = settings.section("rope_parameters")
        rope.require("rope_type", "axial", "default")
        usual = {"num_hidden_layers": settings.size("depth")}
        usual["num_attention_heads"] = settings.size("num_heads", 16)
        sizes = super().read(
            given,
            {**defaults, **usual},
            merge=settings.size("spatial_merge_size", 2),
            frames=settings.size("temporal_patch_size", 2),
            theta=rope.positive("rope_theta", 1e4),
            table_side=math.isqrt(settings.count("num_position_embeddings", 0)),
            **others,
        )
        if sizes.width // sizes.heads % 4:
            raise settings.error("num_heads", "the size of a head must be a multiple of 4")
        return sizes

    def rules(self, tower: str) -> list[Rule]:
        """The rules for a checkpoint with `patch_embed`, `blocks` and `merger` under `tower`."""
        names = {"norm1": "layer_norm1", "norm2": "layer_norm2"}
        names |= {"attn.qkv": "self_attn.qkv_proj", "attn.proj": "self_attn.out_proj"}
        names |= {"linear_fc1": "fc1", "linear_fc2": "fc2"}
        return [
            Rename(f"{tower}.patch_embed.proj", f"{tower}.patch_embed"),
            Reshape(f"{tower}.patch_embed.weight", (self.width, -1)),
            Rename(f"{tower}.pos_embed.weight", f"{tower}.pos_embed"),
            *(Rename(old, new) for old, new in names.items()),
        ]

    def prepare(self, image: Image, settings: Settings, detail: str) -> PictureInput:
        """Implements `preprocess_image`. `settings` is the result of `image_settings`."""
        pixels, unit = Pixels.read(settings, "bicubic", *Pixels.CLIP), self.patch_size * self.merge
        size = settings.section("size")
        least = settings.size("min_pixels", size.size("shortest_edge", 56 * 56))
        most = settings.size("max_pixels", size.size("longest_edge", 1280 * 28 * 28))
        most = min(most, _MOST_TOKENS[detail] * unit**2)
        columns, rows = _grid_for(image.width, image.height, unit, min(least, most), most)
        values = pixels.values(pixels.resized(image, columns * unit, rows * unit))

        places, arrays = patch_places(rows * self.merge, columns * self.merge, self.merge), {}
        if self.window:
            # Sort the patches by window. `order` restores the tokens' order after the tower.
            down, across = (places[:, :2] // (self.window * self.merge)).T
            places[:, 2] = down * columns + across
            by_window = np.argsort(places[:, 2], kind="stable")
            places = places[by_window]
            arrays["order"] = np.argsort(by_window[:: self.merge**2]).astype(np.int32)
        if self.table_side:
            arrays |= _bilinear(places[:, :2], self.table_side)
        patches = cut_patches(values, self.patch_size, places)[:, :, None].repeat(self.frames, 2)
        arrays |= {"pixels": patches.reshape(len(places), -1), "patches": places}
        return PictureInput(arrays, rows * columns)

    def place(self, length: int, pictures: Mapping[int, PictureInput]) -> Placement:
        """Implements `place_tokens` for multimodal rope. A picture's tokens get their row on axis 1
        and their column on axis 2. The text after it continues from the highest position."""
        positions, done, start = np.empty((length, 3), np.int64), 0, 0
        for first, picture in pictures.items():
            positions[done:first] = np.arange(start, start := start + first - done)[:, None]
            columns = picture.arrays["patches"][:, 1].max() // self.merge + 1
            rows, across = np.divmod(np.arange(picture.tokens), columns)
            own = start + np.stack([np.zeros_like(rows), rows, across], 1)
            positions[first : (done := first + picture.tokens)], start = own, own.max() + 1
        positions[done:] = np.arange(start, start + length - done)[:, None]
        return Placement(positions=positions)


def _grid_for(width: int, height: int, unit: int, least: int, most: int) -> tuple[int, int]:
    """The columns and rows of `unit` pixels that best fit a picture, with an area in pixels between
    `least` and `most`. This is transformers' `smart_resize`."""
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"A picture of {width} x {height} pixels is too thin for this model. Crop it, or pad "
            "its short side."
        )
    columns, rows = round(width / unit), round(height / unit)
    if columns * rows * unit**2 > most:
        shrink = math.sqrt(width * height / most)
        columns, rows = (math.floor(side / shrink / unit) for side in (width, height))
    elif columns * rows * unit**2 < least:
        growth = math.sqrt(least / (width * height))
        columns, rows = (math.ceil(side * growth / unit) for side in (width, height))
    return max(columns, 1), max(rows, 1)


def _bilinear(places: np.ndarray, side: int) -> dict[str, np.ndarray]:
    """For each patch, the position table's four nearest entries and their bilinear weights. The
    table's corners are aligned with the picture's."""
    exact = places * (side - 1) / np.maximum(places.max(0), 1)
    entries = np.minimum(exact.astype(np.int32)[..., None] + [0, 1], side - 1)
    shares = np.stack([1 - exact % 1, exact % 1], -1)
    corners = entries[:, 0, :, None] * side + entries[:, 1, None, :]
    return {
        "corners": corners.reshape(-1, 4).astype(np.int32),
        "shares": (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(-1, 4).astype(np.float32),
    }
