"""4-bit rounding that knows which inputs a matrix gets. The stored format is the ordinary one.

Each group's scale is searched for the least error, weighted by the size of the inputs. Then the
columns are rounded one by one, the busiest first, and each one's error is passed on to the columns
that correlate with it, as in GPTQ (Frantar et al., 2022). Correlations are kept only within
blocks of columns, which bounds the time and the memory.
"""

from typing import Self

import attrs
import numpy as np

from modelbay.quantization.formats import GROUP, INT4, Quantized, whole_groups

_MOST_GROUPS_IN_BLOCK = 24
_SEARCH_VALUES = 1 << 16  # The search makes many passes, which should stay in the CPU's cache.
_DAMPING = 0.1  # Keeps a short text's chance correlations from being trusted.
_PEAK_CODES = np.linspace(
    -6.75, -9.5, 12, dtype=np.float32
)  # What a group's largest weight may map to.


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

    def quantize(self, rows: np.ndarray) -> Quantized:
        weights = in_blocks(rows)
        groups, importance = (
            weights.reshape(-1, GROUP, len(rows)),
            self.importance.reshape(-1, GROUP),
        )
        step = max(1, _SEARCH_VALUES // groups[0].size)
        parts = (slice(at, at + step) for at in range(0, len(groups), step))
        scales = np.concatenate([_best_scales(groups[part], importance[part]) for part in parts])
        steps = scales.astype(np.float32).reshape(len(weights), -1, len(rows))
        blocks, codes = np.arange(len(weights))[:, None], np.empty(weights.shape, np.int8)
        ordered = weights[blocks, self.order], steps[blocks, self.order // GROUP]
        codes[blocks, self.order] = self._round(*ordered)
        columns = rows.shape[1]
        return Quantized(
            INT4, codes.reshape(-1, len(rows))[:columns].T, scales[: whole_groups(columns)].T
        )

    def _round(self, weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """The codes for [block, step, row]. Errors reach later steps as matrix products."""
        codes, errors = np.empty(weights.shape, np.int8), np.empty_like(weights)
        divisors = np.where(scales == 0, 1, scales)
        for first in range(0, weights.shape[1], GROUP):
            batch = slice(first, first + GROUP)
            targets = weights[:, batch] + self.feedback[:, batch, :first] @ errors[:, :first]
            for step in range(first, first + GROUP):
                recent = self.feedback[:, step, None, first:step] @ errors[:, first:step]
                target = targets[:, step - first] + recent[:, 0]
                codes[:, step] = code = np.rint(target / divisors[:, step]).clip(-8, 7)
                errors[:, step] = weights[:, step] - code * scales[:, step]
        return codes


def _best_scales(groups: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """For [group, column, row], the float16 scales [group, row]."""
    low, high = groups.min(1), groups.max(1)
    scales = (np.where(-low >= high, low, high) / _PEAK_CODES[:, None, None]).astype(np.float16)
    exact, error, costs = np.empty_like(groups), np.empty_like(groups), []
    for step in scales.astype(np.float32):
        np.multiply(groups, 1 / np.where(step == 0, 1, step)[:, None], out=exact)
        np.rint(exact, out=error).clip(-8, 7, out=error)
        error -= exact
        error *= error
        costs.append(np.where(step == 0, np.inf, (importance[:, None] @ error)[:, 0] * step**2))
    return np.take_along_axis(scales, np.argmin(costs, axis=0)[None], axis=0)[0]
