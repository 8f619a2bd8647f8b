"""The publisher's tiling: a picture is resized twice, cut into tiles, and given a global view."""

import math
from typing import TYPE_CHECKING

import numpy as np

from modelbay.plugin import PictureInput, Pixels, Settings, TowerSizes

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_LONGEST_SIDE = 4096


def prepare(image: "Image", settings: Settings, tower: TowerSizes, detail: str) -> PictureInput:
    pixels, side = Pixels.read(settings, "lanczos"), tower.image_size
    settings.require("max_image_size", {"longest_edge": side})
    longest = min(settings.section("size").size("longest_edge", 4 * side), _LONGEST_SIDE)
    image = pixels.resized(
        image, *_with_long_side(image.size, side if detail == "low" else longest)
    )
    columns, rows = _grid(image.size, side) if settings.flag("do_image_splitting", True) else (1, 1)
    image = pixels.resized(image, columns * side, rows * side)

    tiles, count = [], (tower.side // tower.merge) ** 2
    layout: list[str | int] = []
    before = ""
    for row in range(rows if columns * rows > 1 else 0):
        for column in range(columns):
            tiles.append(
                image.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
            )
            layout += [f"{before}{_AROUND}<row_{row + 1}_col_{column + 1}>", count]
            before = ""
        before = "\n"
    tiles.append(pixels.resized(image, side, side))
    layout += [f"{before * 2}{_AROUND}<global-img>", count, _AROUND]
    patches = np.concatenate([tower.patches(pixels.values(tile)) for tile in tiles])
    return PictureInput({"pixels": patches}, count * len(tiles), tiles=len(tiles), layout=layout)


def _with_long_side(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Scale a size to a long side of `longest`, and round the short side up to an even number."""
    (width, height), ratio = size, size[0] / size[1]
    short = int(longest / ratio if width >= height else longest * ratio)
    short = max(short + short % 2, 1)
    return (longest, short) if width >= height else (short, longest)


def _grid(size: tuple[int, int], side: int) -> tuple[int, int]:
    """The columns and rows of tiles that cover a picture of this size."""
    (width, height), ratio = size, size[0] / size[1]
    along = math.ceil(max(size) / side)
    short = int(along * side / ratio if width >= height else along * side * ratio)
    across = max(math.ceil(short / side), 1)
    return (along, across) if width >= height else (across, along)
