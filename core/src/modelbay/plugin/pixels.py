"""What most image processors do: resize, normalize, and cut into patches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np

from modelbay.plugin.config import Checkpoint, Settings

if TYPE_CHECKING:
    from PIL.Image import Image

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""Pillow's resampling filters, indexed by the number that `resample` holds in the settings."""


def image_settings(checkpoint: Checkpoint) -> Settings:
    """The image processor's settings, wherever transformers 4 or 5 has saved them."""
    nested = checkpoint.settings("processor_config.json").section("image_processor")
    return nested if nested.values else checkpoint.settings("preprocessor_config.json")


@attrs.frozen(kw_only=True)
class Pixels:
    """How a picture is resized, and how its bytes are rescaled and normalized for a tower."""

    resample: int
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    """The mean and standard deviation that CLIP was trained with."""

    @classmethod
    def read(
        cls,
        settings: Settings,
        resample: str,
        mean: Sequence[float] = (0.5, 0.5, 0.5),
        std: Sequence[float] = (0.5, 0.5, 0.5),
    ) -> Self:
        """Read an image processor's `settings`. The other arguments are the family's defaults;
        `resample` is a name such as "bicubic"."""
        settings.require("do_resize", True)
        settings.require("resample", *range(len(_FILTERS)))
        mean, std = settings.numbers("image_mean", mean), settings.numbers("image_std", std)
        if len(mean) != 3:
            raise settings.error("image_mean", "it must hold three numbers")
        if len(std) != 3 or min(std) <= 0:
            raise settings.error("image_std", "it must hold three numbers above 0")
        rescales, normalizes = (settings.flag(key, True) for key in ("do_rescale", "do_normalize"))
        return cls(
            resample=int(settings.number("resample", _FILTERS.index(resample))),
            scale=settings.positive("rescale_factor", 1 / 255) if rescales else 1,
            mean=mean if normalizes else (0, 0, 0),
            std=std if normalizes else (1, 1, 1),
        )

    def resized(self, image: Image, width: int, height: int) -> Image:
        return image.resize((width, height), self.resample)

    def values(self, image: Image) -> np.ndarray:
        """The rescaled and normalized pixels, as float32 [3, height, width]."""
        levels = np.arange(256) * self.scale
        tables = (levels - np.array(self.mean)[:, None]) / np.array(self.std)[:, None]
        bands = zip(tables.astype(np.float32), image.split(), strict=True)
        return np.stack([table[np.asarray(band)] for table, band in bands])


def patch_places(rows: int, columns: int, merge: int) -> np.ndarray:
    """Each patch's row, column and window (always 0): int32 [patches, 3], as `Patches` takes it.

    The patches of each `merge` by `merge` square are consecutive, so a reshape joins them into a
    token.
    """
    grid = np.indices((rows, columns, 1), np.int32).reshape(3, -1, merge, columns // merge, merge)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 3)


def cut_patches(values: np.ndarray, size: int, places: np.ndarray) -> np.ndarray:
    """Cut [3, height, width] into [patches, 3, size, size], in the order of `places`."""
    rows, columns = values.shape[1] // size, values.shape[2] // size
    grid = values[:, : rows * size, : columns * size].reshape(3, rows, size, columns, size)
    return grid.transpose(1, 3, 0, 2, 4)[places[:, 0], places[:, 1]]
