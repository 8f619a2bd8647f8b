"""The publisher's preprocessing: a global view and tiles, and the order of their tokens."""

import math

import numpy as np
from PIL import Image

from modelbay.plugin import PictureInput, Pixels, RequestError, Settings
from modelbay_phi3v.config import CROP, GRID

_MOST_CROPS = 256
_ROW_END, _TILES_END, _FIRST_FEATURE = 0, 1, 2


def prepare(image: Image.Image, settings: Settings) -> PictureInput:
    crops = settings.size("num_crops", 1)
    if crops > _MOST_CROPS:
        raise settings.error("num_crops", f"it may be at most {_MOST_CROPS}")
    pixels = Pixels.read(settings, "bilinear", *Pixels.CLIP)
    whole = pixels.values(Image.fromarray(_fit_to_tiles(image, crops)))
    rows, columns = whole.shape[1] // CROP, whole.shape[2] // CROP
    tiles = whole.reshape(3, rows, CROP, columns, CROP).transpose(1, 3, 0, 2, 4)
    view = _resize_axis(_resize_axis(whole, axis=1), axis=2)
    views = np.concatenate([view[None], tiles.reshape(-1, 3, CROP, CROP)])
    order = _token_order(rows, columns)
    return PictureInput({"pixels": np.ascontiguousarray(views), "order": order}, len(order))


def _fit_to_tiles(image: Image.Image, crops: int) -> np.ndarray:
    """Resize a picture to as large as `crops` tiles allow, and pad it with white to whole tiles."""
    tall = image.width < image.height
    wide = image.transpose(Image.Transpose.TRANSPOSE) if tall else image
    ratio = wide.width / wide.height
    across = max(
        count for count in range(1, crops + 1) if count * math.ceil(count / ratio) <= crops
    )
    height = int(across * CROP / ratio)
    if height == 0:
        raise RequestError(
            f"A picture of {image.width} x {image.height} pixels is too thin for this model. "
            "Crop it, or pad its short side."
        )
    resized = np.asarray(wide.resize((across * CROP, height), Image.Resampling.BILINEAR))
    missing = -height % CROP
    margins = ((missing // 2, missing - missing // 2), (0, 0), (0, 0))
    padded = np.pad(resized, margins, constant_values=255)
    return padded.swapaxes(0, 1) if tall else padded


def _resize_axis(values: np.ndarray, axis: int) -> np.ndarray:
    """Resize one axis to `CROP` with torch's bicubic, which, unlike Pillow's, does not
    antialias."""
    size = values.shape[axis]
    centres = (np.arange(CROP) + 0.5) * size / CROP - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - a - 3) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a)
    neighbours = values.swapaxes(axis, -1)[..., taps.clip(0, size - 1)]
    return (neighbours * weights.astype(np.float32)).sum(-1).swapaxes(axis, -1)


def _token_order(rows: int, columns: int) -> np.ndarray:
    """The tiles' tokens as one grid, then the global view's. One separator ends each row, and
    another stands between the tiles and the global view."""
    features = _FIRST_FEATURE + np.arange((1 + rows * columns) * GRID**2).reshape(-1, GRID, GRID)
    tiles = features[1:].reshape(rows, columns, GRID, GRID).swapaxes(1, 2)

    def by_row(grid: np.ndarray) -> np.ndarray:
        return np.pad(grid, ((0, 0), (0, 1)), constant_values=_ROW_END).ravel()

    parts = by_row(tiles.reshape(rows * GRID, -1)), np.array([_TILES_END]), by_row(features[0])
    return np.concatenate(parts).astype(np.int32)
