"""Rounding that tries several scales for each group, and keeps the one that loses least.

It is for formats without zero points or minimums, whose table, if any, holds rising integers.
"""

import functools
from typing import Any

import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, in_groups
from modelbay.quantization.rounding import as_rows, columns_first, largest_of, round_nearest

_SEARCH_VALUES = 1 << 16  # The search makes many passes, which should stay in the CPU's cache.

# By how many levels a group's largest weight may miss the lowest level, which has no positive twin.
_MISSES = np.linspace(-0.8, 1.2, 6, dtype=np.float32)
_MISSES_OF_FEW = np.linspace(-3, 0.5, 12, dtype=np.float32)
"""In a small group with fine levels, a coarser scale often happens to fit better."""


def round_searched(rows: np.ndarray, format: Format) -> Quantized:
    if format.bits == 8:
        return round_nearest(rows, format)
    arrays, steps = search_scales(rows, format, _MISSES_OF_FEW if format.group < GROUP else _MISSES)
    levels = nearest_levels(columns_first(rows, format) / np.where(steps == 0, 1, steps), format)
    return Quantized(format, as_rows(codes_of(levels, format), rows, format), **arrays)


def search_scales(
    rows: np.ndarray, format: Format, misses: np.ndarray, importance: np.ndarray | None = None
) -> tuple[dict[str, Any], np.ndarray]:
    """The format's arrays of scales, and the float32 [rows, groups] that they stand for.

    `importance` weighs each column's errors. Without it a weight counts by its size, since large
    weights tend to meet large inputs.
    """
    weights = None if importance is None else columns_first(importance[None], format)
    count = max(1, _SEARCH_VALUES // rows.shape[1])
    parts = [
        _search(columns_first(rows[at : at + count], format), weights, format, misses)
        for at in range(0, len(rows), count)
    ]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return arrays, arrays.pop("steps")


def _search(
    groups: np.ndarray, importance: np.ndarray | None, format: Format, misses: np.ndarray
) -> dict[str, np.ndarray]:
    """`groups` is [place in the group, row, group]."""
    if importance is None:
        importance = np.abs(groups)
        importance += importance.mean(0)
    lowest, peaks = min(format.table or format.code_range), largest_of(groups.min(0), groups.max(0))
    near = 1 + misses / 2 ** (format.bits - 1)
    exact, arrays = peaks / (lowest * near[:, None, None]), {}
    if format.block:
        sizes = in_groups(np.abs(exact[0]), format.block // format.group)
        arrays["block_scales"] = (sizes.max(2) / format.scale_range[1]).astype(np.float16)
        outer = arrays["block_scales"].astype(np.float32).repeat(sizes.shape[2], axis=1)
        outer = outer[:, : peaks.shape[1]]
        inner = np.rint(exact / np.where(outer == 0, 1, outer)).clip(*format.scale_range)
        scales, steps = inner.astype(np.int8), inner * outer
    else:
        scales = exact.astype(np.float16)
        steps = scales.astype(np.float32)
    costs, scaled = np.empty_like(steps), np.empty_like(groups)
    for cost, step in zip(costs, steps, strict=True):
        np.multiply(groups, 1 / np.where(step == 0, 1, step), out=scaled)
        errors = nearest_levels(scaled, format)
        errors -= scaled
        errors *= errors
        errors *= importance
        cost[:] = np.where(step == 0, np.inf, errors.sum(0) * step**2)
    best = costs.argmin(0)[None]
    arrays["scales"], arrays["steps"] = (np.take_along_axis(a, best, 0)[0] for a in (scales, steps))
    return arrays


def nearest_levels(values: np.ndarray, format: Format) -> np.ndarray:
    """The nearest of the numbers that the codes stand for."""
    if not format.table:
        rounded = np.rint(values)
        return rounded.clip(*format.code_range, out=rounded)
    halves = values * 2
    halves -= 2 * format.table[0]
    return _by_half_steps(format.table).take(halves.astype(np.intp), mode="clip")


def codes_of(levels: np.ndarray, format: Format) -> np.ndarray:
    if not format.table:
        return levels
    first, last = int(format.table[0]), int(format.table[-1])
    codes = np.searchsorted(format.table, np.arange(first, last + 1)).astype(np.uint8)
    return codes.take((levels - first).astype(np.intp))


@functools.cache
def _by_half_steps(table: tuple[float, ...]) -> np.ndarray:
    """Between integers, the nearest one changes only at multiples of a half."""
    levels = np.array(table, np.float32)
    middles = np.arange(table[0] + 0.25, table[-1] + 0.5, 0.5)
    return levels[np.abs(middles[:, None] - levels).argmin(1)]
