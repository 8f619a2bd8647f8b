"""A tower that takes a picture at its own size: its settings, its rules and its preprocessing."""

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
"""By the request's `detail`. The time of attention grows with the square of this."""
_MOST_OBLONG = 200


@attrs.frozen(kw_only=True)
class GridSizes(TowerSizes):
    """What `GridTower` takes."""

    frames: int
    """A patch is so many frames deep, and a picture fills them all."""
    theta: float
    table_side: int = 0
    """Of the table of positions that is stretched over the picture, if there is one."""
    deep_layers: tuple[int, ...] = ()
    """The layers whose output is also merged into features, for the decoder's first blocks."""
    window: int = 0
    """The side of a window in tokens, if there are any."""
    whole_layers: tuple[int, ...] = ()
    """With windows, the layers that see the whole picture."""
    gated: bool = False
    """Whether it has gated MLPs and RMS norms."""
    patch_bias: bool = True

    @classmethod
    def read(cls, given: Settings, defaults: Mapping[str, Any], **others: Any) -> Self:
        """From a `vision_config` whose keys are `depth`, `num_heads`, `spatial_merge_size`..."""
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
        """For a checkpoint whose `tower` has `patch_embed`, `blocks` and `merger`."""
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
        """For `preprocess_image`, with the `image_settings`."""
        pixels, unit = Pixels.read(settings, "bicubic", *Pixels.CLIP), self.patch_size * self.merge
        size = settings.section("size")
        least = settings.size("min_pixels", size.size("shortest_edge", 56 * 56))
        most = settings.size("max_pixels", size.size("longest_edge", 1280 * 28 * 28))
        most = min(most, _MOST_TOKENS[detail] * unit**2)
        columns, rows = _grid_for(image.width, image.height, unit, min(least, most), most)
        values = pixels.values(pixels.resized(image, columns * unit, rows * unit))

        places, arrays = patch_places(rows * self.merge, columns * self.merge, self.merge), {}
        if self.window:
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
        """For `place_tokens`. A picture's tokens stand at their rows and columns, on the axes 1 and
        2, and the text after it goes on from the highest."""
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
    """The nearest columns and rows of `unit` pixels whose area is within the bounds."""
    if max(width, height) > _MOST_OBLONG * min(width, height):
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
    """For each patch, the table's four nearest entries and their shares. The corners meet."""
    exact = places * (side - 1) / np.maximum(places.max(0), 1)
    entries = np.minimum(exact.astype(np.int32)[..., None] + [0, 1], side - 1)
    shares = np.stack([1 - exact % 1, exact % 1], -1)
    corners = entries[:, 0, :, None] * side + entries[:, 1, None, :]
    return {
        "corners": corners.reshape(-1, 4).astype(np.int32),
        "shares": (shares[:, 0, :, None] * shares[:, 1, None, :]).reshape(-1, 4).astype(np.float32),
    }
