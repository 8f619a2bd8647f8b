"""Packs LoRA factors in the layout of `manifest.low_rank`, for a matrix or a shard's part of
one."""

import attrs
import numpy as np

from modelbay.imports import register_dtypes
from modelbay.manifest import Cut
from modelbay.manifest.low_rank import LINE, RANK_TILE, LowRank


def rows_of_cut(cut: Cut | None, rows: int) -> np.ndarray:
    return np.concatenate([np.arange(*run) for run in (cut.rows if cut else [(0, rows)])])


def for_rows(sizes: LowRank, rows: np.ndarray, outputs: int) -> LowRank | None:
    """`sizes` for a shard that holds these `rows` of the matrix, with `outputs` on each side."""
    bands = []
    for band in sizes.bands:
        own = np.flatnonzero((band.start <= rows) & (rows < band.stop))
        for side in np.unique(own // outputs):
            first, last = own[own // outputs == side][[0, -1]].tolist()
            bands.append(attrs.evolve(band, start=first, stop=last + 1))
    return attrs.evolve(sizes, bands=tuple(bands)) if bands else None


def pack_down(sizes: LowRank, down: np.ndarray) -> np.ndarray:
    """Pack `down` from [adapters, ranks, inputs]. Ranks beyond those of the bands are dropped."""
    padded = np.pad(down[:, : sizes.rank], [(0, 0), (0, 0), (0, -down.shape[2] % LINE)])
    tiles = padded.reshape(-1, RANK_TILE, padded.shape[2] // LINE, LINE)
    return as_lines(tiles.swapaxes(1, 2), sizes)


def pack_up(sizes: LowRank, up: np.ndarray, outputs: int) -> np.ndarray:
    """Pack `up` from [adapters, ranks, rows]."""
    sides = up.reshape(*up.shape[:2], -1, outputs)
    pieces = []
    for each in sizes.place(outputs):
        own = sides[:, each.band.first_rank :][:, : each.band.ranks, each.side]
        padded = np.pad(own, [(0, 0), (0, 0), (0, -outputs % LINE)])
        panels = padded.reshape(*own.shape[:2], -1, LINE).transpose(2, 0, 1, 3)
        pieces.append(as_lines(panels[each.panels.start : each.panels.stop], sizes))
    return np.concatenate(pieces)


def as_lines(values: np.ndarray, sizes: LowRank) -> np.ndarray:
    lines = np.ascontiguousarray(values, np.float32).reshape(-1, LINE)
    if sizes.dtype == "bfloat16":
        register_dtypes()
        lines = np.ascontiguousarray(
            lines.astype("bfloat16").reshape(-1, 2, LINE // 2).swapaxes(1, 2)
        )
    return lines.reshape(-1).view(np.uint32)
