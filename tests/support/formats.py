"""A matrix in any of the kernels' formats."""

import attrs
import numpy as np

from modelbay.quantization.formats import Format, Quantized
from modelbay.quantization.rounding import round_float8, round_nearest


def stored(weights, format):
    """What `panels.pack` takes. Scales and zeros differ from group to group."""
    random = np.random.default_rng(0)
    if not format.has_codes:
        return weights.astype(format.dtype)
    if format.is_float8:
        scales = random.uniform(0.01, 0.02, (len(weights), -(-weights.shape[1] // 64)))
        return Quantized(round_float8(weights, format, 0.015).codes, scales.astype("f4"), 64)
    if format is Format.INT4_ZEROS:
        rows = round_nearest(weights, Format.INT4)
        return attrs.evolve(rows, zeros=random.integers(-3, 4, rows.scales.shape, np.int8))
    return round_nearest(weights, format)


def values(rows):
    return rows.values() if isinstance(rows, Quantized) else rows.astype(np.float32)


def reader(rows):
    """`Coding.read` for rows that are in memory."""

    def read(start, stop):
        zeros = None if rows.zeros is None else rows.zeros[start:stop]
        return Quantized(rows.codes[start:stop], rows.scales[start:stop], rows.group, zeros)

    return read
