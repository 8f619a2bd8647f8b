"""Rounding that knows which inputs a matrix gets. The stored format is the ordinary one.

Each group's scale is searched for the least error, weighted by the size of the inputs. Then the
columns are rounded one by one, the busiest first, and each one's error is passed on to the columns
that correlate with it, as in GPTQ (Frantar et al., 2022). Correlations are kept only within
blocks of columns, which bounds the time and the memory.
"""

from typing import Self

import attrs
import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, whole_groups
from modelbay.quantization.search import codes_of, nearest_levels, search_scales

_MOST_GROUPS_IN_BLOCK = 24
_DAMPING = 0.1  # Keeps a short text's chance correlations from being trusted.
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
    importance: np.ndarray
    """[block, column]: each input's mean square, damped."""
    order: np.ndarray
    """[block, step]: the column that is rounded at each step."""
    feedback: np.ndarray
    """[block, step, earlier step]: how much of an earlier error a step makes up for."""

    @classmethod
    def from_moments(cls, moments: np.ndarray) -> Self:
        """From the sums of products of the inputs, [block, column, column]."""
        squares = np.diagonal(moments, axis1=1, axis2=2)
        damping = _DAMPING * float(np.median(squares[squares > 0])) if squares.any() else 1.0
        order = np.argsort(-squares, axis=1, kind="stable")
        feedback = np.empty_like(moments)
        for block, columns in enumerate(order):
            matrix = moments[block][np.ix_(columns, columns)].astype(np.float64)
            matrix[np.diag_indices_from(matrix)] += damping + 1e-3 * np.diagonal(matrix)
            # With matrix = U @ U.T for an upper triangular U, no inverse is needed.
            upper = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
            feedback[block] = (upper / np.diagonal(upper)).T
        importance = (squares + damping) / (squares.max() + damping)
        return cls(importance.astype(np.float32), order, feedback)

    def quantize(self, rows: np.ndarray, format: Format) -> Quantized:
        columns = rows.shape[1]
        arrays, scales = search_scales(rows, format, _MISSES, self.importance.ravel()[:columns])
        weights, steps = in_blocks(rows), in_blocks(scales.repeat(format.group, 1)[:, :columns])
        ordered = np.arange(len(weights))[:, None], self.order
        levels = np.empty_like(weights)
        levels[ordered] = self._round(weights[ordered], steps[ordered], format)
        codes = codes_of(levels.reshape(-1, len(rows))[:columns], format).astype(format.dtype)
        return Quantized(format, codes.T, **arrays)

    def _round(self, weights: np.ndarray, scales: np.ndarray, format: Format) -> np.ndarray:
        """The levels for [block, step, row]. Errors reach later steps as matrix products."""
        levels, errors = np.empty_like(weights), np.empty_like(weights)
        divisors = np.where(scales == 0, 1, scales)
        for first in range(0, weights.shape[1], GROUP):
            batch = slice(first, first + GROUP)
            targets = weights[:, batch] + self.feedback[:, batch, :first] @ errors[:, :first]
            for step in range(first, first + GROUP):
                recent = self.feedback[:, step, None, first:step] @ errors[:, first:step]
                target = targets[:, step - first] + recent[:, 0]
                levels[:, step] = level = nearest_levels(target / divisors[:, step], format)
                errors[:, step] = weights[:, step] - level * scales[:, step]
        return levels


def takes_calibration(format: Format) -> bool:
    return format.bits < 6
