"""Keeps rows that are very small or very large within the range of float16.

Scales, and the operands of tensor cores, are float16. A row that would vanish or overflow there is
stored times a power of two, which the kernels undo exactly. Any other row is left as it is.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from modelbay.quantization.formats import BFLOAT16, FLOAT32, Format, Quantized
from modelbay.quantization.rounding import float8_limit

LOWEST, HIGHEST = -80, 120
"""The range of a row's exponent. Below it, a bias would overflow when a kernel divides it by the
power of two."""
_LARGEST, _LEAST_NORMAL = 65504, 2.0**-14
_LEAST_SCALE = 2.0**-18  # Float16 still has 7 bits of precision there.
_GOAL = 10  # The exponent that a rescaled row's largest weight gets.


def round_in_range(
    rows: np.ndarray, format: Format, rounding: Callable[[np.ndarray], Quantized]
) -> Quantized:
    """Round float32 rows, first rescaling those that need it."""
    exponents = _exponents(np.maximum(rows.max(axis=1), -rows.min(axis=1)), format)
    if exponents is None:
        return rounding(rows)
    return attrs.evolve(rounding(np.ldexp(rows, -exponents[:, None])), exponents=exponents)


def as_floats(rows: np.ndarray, format: Format) -> Quantized:
    """Convert float32 rows to a plain float format, rescaling those that need it."""

    def narrow(values: np.ndarray) -> Quantized:
        return Quantized(format, values.astype(format.dtype, copy=False))

    return narrow(rows) if format in (FLOAT32, BFLOAT16) else round_in_range(rows, format, narrow)


def scales_in_range(rows: Quantized) -> Quantized:
    """Rescale the rows whose scales, given in a wider type, would not fit in float16."""
    format, arrays = rows.format, rows.arrays()
    names = [("block_" if format.block else "") + name for name in ("scales", "minimums")]
    outer = {name: arrays[name] for name in names if name in arrays}
    if all(values.dtype == np.float16 for values in outer.values()):
        return rows
    spans = zip(outer.values(), (_steps(format), 2**format.scale_bits), strict=False)
    sizes = np.max([np.abs(values).max(axis=1).astype(float) * n for values, n in spans], axis=0)
    if (exponents := _exponents(sizes, format)) is None:
        return rows
    scaled: dict[str, Any] = {
        name: np.ldexp(values.astype(np.float32), -exponents[:, None])
        for name, values in outer.items()
    }
    if rows.exponents is not None:
        exponents = (exponents.astype(int) + rows.exponents).clip(LOWEST, HIGHEST).astype(np.int8)
    return attrs.evolve(rows, exponents=exponents, **scaled)


def _exponents(sizes: np.ndarray, format: Format) -> np.ndarray | None:
    """Each row's exponent, from the size of its largest weight. `None` if no row needs one."""
    least = _LEAST_NORMAL
    if format.scales == "float16":
        least = max(least, _LEAST_SCALE * _steps(format))
    outside = (sizes > _LARGEST) | ((sizes > 0) & (sizes < least))
    if not outside.any():
        return None
    return np.where(outside, np.frexp(sizes)[1] - _GOAL, 0).clip(LOWEST, HIGHEST).astype(np.int8)


def _steps(format: Format) -> float:
    """The largest weight that the format can represent with a float scale of 1."""
    if format.is_float8:
        return float8_limit(format)
    code = max(map(abs, format.table or format.code_range))
    return code * (format.scale_range[1] if format.block else 1)
