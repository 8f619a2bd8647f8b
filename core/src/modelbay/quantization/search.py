"""Rounding that tries several scales for each group, and keeps the one that loses least.

It is for formats without zero points or minimums, whose table, if any, holds rising integers.
"""

import functools

import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, in_groups
from modelbay.quantization.rounding import as_rows, columns_first, largest_of, round_nearest

# The candidate scales, as offsets in levels between a group's largest weight and the lowest level.
_MISSES = np.linspace(-0.8, 0.8, 5, dtype=np.float32)
_MISSES_OF_FEW = np.linspace(-3, 0.5, 12, dtype=np.float32)
"""In a small group with fine levels, a coarser scale often happens to fit better."""
_MISSES_OF_BYTES = np.linspace(-8, 0.4, 16, dtype=np.float32)


def round_searched(rows: np.ndarray, format: Format, inputs: np.ndarray | None = None) -> Quantized:
    """Round with the best of several scales for each group.

    `inputs` is the mean square of each column's input, which weights its errors. Without it, a
    weight's magnitude is used, since large weights tend to meet large inputs.
    """
    if format.bits == 8 and not format.rotated:
        return round_nearest(rows, format)
    groups = columns_first(rows, format)
    misses = _MISSES_OF_FEW if format.group < GROUP else _MISSES
    if format.rotated:
        importance, misses = np.ones(1, np.float32), _MISSES_OF_BYTES
    elif inputs is None:
        importance = np.abs(groups)
        importance += importance.mean(0)
    else:
        importance = columns_first(inputs[None], format)
    block_scales, units = scale_units(groups, format, misses)
    scales, steps = best_scales(groups, importance, units, format, misses)
    levels = nearest_levels(groups / np.where(steps == 0, 1, steps), format)
    codes = as_rows(codes_of(levels, format), rows, format)
    return Quantized(format, codes, scales, block_scales=block_scales)


def scale_units(
    groups: np.ndarray, format: Format, misses: np.ndarray
) -> tuple[np.ndarray | None, np.ndarray]:
    """The blocks' scales, and the same repeated for each group. Without blocks: `None`, and ones.

    `groups` is [index in the group, row, group].
    """
    if not format.block:
        return None, np.ones(groups.shape[1:], np.float32)
    widest = np.abs(_candidates(groups, format, misses[:1])[0])
    blocks = in_groups(widest, format.block // format.group)
    scales = (blocks.max(2) / format.scale_range[1]).astype(np.float16)
    return scales, scales.astype(np.float32).repeat(blocks.shape[2], 1)[:, : groups.shape[2]]


def best_scales(
    groups: np.ndarray,
    importance: np.ndarray,
    units: np.ndarray,
    format: Format,
    misses: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's best scale as it is stored, and the float32 value that it stands for.

    A group lies along the first axis. `importance` weighs each weight's squared error.
    """
    exact = _candidates(groups, format, misses) / np.where(units == 0, 1, units)
    if format.block:
        scales = np.rint(exact).clip(*format.scale_range).astype(np.int8)
    else:
        scales = exact.astype(np.float16)
    steps = scales * units
    costs, scaled = np.empty_like(steps), np.empty_like(groups)
    for cost, step in zip(costs, steps, strict=True):
        np.multiply(groups, 1 / np.where(step == 0, 1, step), out=scaled)
        errors = nearest_levels(scaled, format)
        errors -= scaled
        errors *= errors
        errors *= importance
        cost[:] = np.where(step == 0, np.inf, errors.sum(0) * step**2)
    best = costs.argmin(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(steps, best, 0)[0]


def _candidates(groups: np.ndarray, format: Format, misses: np.ndarray) -> np.ndarray:
    lowest = min(format.table or format.code_range) * (1 + misses / 2 ** (format.bits - 1))
    if format.table:
        lowest = np.concatenate([lowest, -lowest])
    return largest_of(groups.min(0), groups.max(0)) / lowest[:, None, None]


def nearest_levels(values: np.ndarray, format: Format) -> np.ndarray:
    """Round each value to the nearest level, that is, a number that a code stands for."""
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
    """The nearest level for each half step. With integer levels, it changes only at those."""
    levels = np.array(table, np.float32)
    middles = np.arange(table[0] + 0.25, table[-1] + 0.5, 0.5)
    return levels[np.abs(middles[:, None] - levels).argmin(1)]
