"""Rounding that uses statistics of a matrix's inputs. The stored format is the ordinary one.

The groups of a row are rounded one by one, those with the largest inputs first. Each group's scale
is searched for the least error, weighted by the size of the inputs. The remaining error is passed
on to the later columns that correlate with it, as in GPTQ (Frantar et al., 2022). Correlations are
kept only within blocks of columns, which bounds the time and the memory.
"""

from typing import Self

import attrs
import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, whole_groups
from modelbay.quantization.rounding import columns_first
from modelbay.quantization.search import (
    best_scales,
    codes_of,
    nearest_levels,
    round_searched,
    scale_units,
)

_MOST_GROUPS_IN_BLOCK = 24
_DAMPING = 0.1  # Gives some weight to an input that the calibration text never activated.
_DOUBT = 4  # Damps correlations from few tokens; it is scaled by a block's columns / tokens.
_MISSES = np.linspace(-1.25, 1.5, 12, dtype=np.float32)


def block_shape(columns: int) -> tuple[int, int]:
    """How many blocks cover the columns, and their size."""
    count = -(-whole_groups(columns) // _MOST_GROUPS_IN_BLOCK)
    return count, -(-whole_groups(columns) // count) * GROUP


def in_blocks(rows: np.ndarray) -> np.ndarray:
    """[rows, columns] as [block, column, row], padded with zeros."""
    count, size = block_shape(rows.shape[1])
    blocks = np.zeros((count * size, len(rows)), np.float32)
    blocks[: rows.shape[1]] = rows.T
    return blocks.reshape(count, size, -1)


@attrs.frozen(eq=False)
class Calibration:
    """The order and the error feedback with which one matrix is rounded."""

    order: np.ndarray
    """[block, step]: the column that is rounded at each step. A group's columns stay together."""
    importance: np.ndarray
    """[block, step]: the cost of an error there, after the later steps have compensated for it."""
    feedback: np.ndarray
    """[block, step, step of an earlier group]: how much of the earlier error a step compensates."""

    @classmethod
    def from_moments(cls, moments: np.ndarray, tokens: int) -> Self:
        """Build it from the inputs' summed outer products, [block, column, column]."""
        squares = np.diagonal(moments, axis1=1, axis2=2)
        damping = _DAMPING * float(np.median(squares[squares > 0])) if squares.any() else 1.0
        doubt = _DOUBT * squares.shape[1] / tokens
        groups = np.argsort(-squares.reshape(len(squares), -1, GROUP).sum(2), 1, kind="stable")
        order = (groups[..., None] * GROUP + np.arange(GROUP)).reshape(squares.shape)
        feedback, importance = np.empty_like(moments), np.empty(squares.shape)
        for block, columns in enumerate(order):
            matrix = moments[block][np.ix_(columns, columns)].astype(np.float64)
            matrix[np.diag_indices_from(matrix)] += damping + doubt * np.diagonal(matrix)
            # Factoring matrix = U @ U.T, with U upper triangular, avoids inverting all of it.
            upper = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
            for first in range(0, len(columns), GROUP):
                own = upper[group := slice(first, first + GROUP), group]
                importance[block, group] = np.square(own).sum(1)
                feedback[block, group] = (upper[:, group] @ np.linalg.inv(own)).T
        return cls(order, (importance / importance.max()).astype(np.float32), feedback)

    def quantize(self, rows: np.ndarray, format: Format) -> Quantized:
        # The head's format, which is precise enough with the search alone.
        if format.group != GROUP:
            importance = np.take_along_axis(self.importance, np.argsort(self.order), 1)
            return round_searched(rows, format, importance.ravel()[: rows.shape[1]])
        groups = columns_first(rows, format)
        block_scales, units = scale_units(groups, format, _MISSES)
        blocks = np.arange(len(self.order))[:, None]
        by_column, by_group = (blocks, self.order), (blocks, self.order[:, ::GROUP] // GROUP)
        weights = in_blocks(rows)[by_column]
        missing = self.order.size // GROUP - units.shape[1]
        units = np.pad(units.T, ((0, missing), (0, 0))).reshape(len(blocks), -1, len(rows))
        levels = np.empty_like(weights)
        scales = np.empty(units.shape, np.int8 if format.block else np.float16)
        levels[by_column], scales[by_group] = self._round(weights, units[by_group], format)
        codes = codes_of(levels.reshape(-1, len(rows))[: rows.shape[1]], format)
        own_scales = scales.reshape(-1, len(rows))[: groups.shape[2]].T
        return Quantized(
            format, codes.astype(format.dtype).T, own_scales, block_scales=block_scales
        )

    def _round(
        self, weights: np.ndarray, units: np.ndarray, format: Format
    ) -> tuple[np.ndarray, np.ndarray]:
        """Round group by group: the levels [block, step, row] and scales [block, group, row]."""
        levels, errors, scales = np.empty_like(weights), np.empty_like(weights), []
        for number, first in enumerate(range(0, weights.shape[1], GROUP)):
            own = slice(first, first + GROUP)
            targets = weights[:, own] + self.feedback[:, own, :first] @ errors[:, :first]
            groups = np.ascontiguousarray(targets.swapaxes(0, 1))
            importance = self.importance[:, own].T[..., None]
            stored, steps = best_scales(groups, importance, units[:, number], format, _MISSES)
            levels[:, own] = nearest_levels(
                targets / np.where(steps == 0, 1, steps)[:, None], format
            )
            errors[:, own] = weights[:, own] - levels[:, own] * steps[:, None]
            scales.append(stored)
        return levels, np.stack(scales, axis=1)


def takes_calibration(format: Format) -> bool:
    return format.bits < 8
