"""The core's own weight formats. `Format` says what a descriptor can express."""

import numpy as np

from modelbay.manifest.formats import Format as Format
from modelbay.manifest.formats import Quantized as Quantized
from modelbay.manifest.formats import RowRange as RowRange
from modelbay.manifest.formats import rotate_groups as rotate_groups

GROUP = 32
"""The number of consecutive weights in a row that the kernels process together."""


def _in_blocks(name: str, bits: int, group: int = GROUP, table: tuple[float, ...] = ()) -> Format:
    """A format with two-level scales, which takes one byte for each group's scale and not two."""
    return Format(
        name=f"{name}_blocks",
        bits=bits,
        group=group,
        table=table,
        block=256,
        scale_bits=8,
        signed_scales=True,
    )


INT3 = Format(name="int3", bits=3, group=40)
INT4 = Format(name="int4", bits=4)
INT4_ZEROS = Format(name="int4_zeros", bits=4, zeros=True)
"""The format of AWQ and GPTQ checkpoints."""
INT5 = Format(name="int5", bits=5)
INT6 = Format(name="int6", bits=6)
INT8 = Format(name="int8", bits=8)
INT8_ROTATED = Format(name="int8_rotated", bits=8, rotated=True)
INT8_COARSE = Format(name="int8_coarse", bits=8, rotated=True, coarse_inputs=True)
NORMAL4_BLOCKS = _in_blocks(
    "normal4", 4, table=(-16, -12, -9, -7, -5, -3, -1, 0, 1, 2, 4, 6, 8, 10, 13, 16)
)
"""Its levels suit normally distributed weights. They stay within ±16, so that AVX2 can sum their
products in 16 bits. The table is asymmetric, so a scale of the other sign may fit better."""
INT5_BLOCKS = _in_blocks("int5", 5)
INT6_BLOCKS = _in_blocks("int6", 6)
INT6_FINE_BLOCKS = _in_blocks("int6_fine", 6, group=16)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
MXFP4 = Format(name="mxfp4", bits=4, scales="e8m0", table=(*_E2M1, *(-x for x in _E2M1)))
E4M3 = Format(name="float8_e4m3fn", bits=8, scales="float32", floats=True)
E5M2 = Format(name="float8_e5m2", bits=8, scales="float32", floats=True)
FLOAT16 = Format(name="float16", bits=16, scales="float32", floats=True)
BFLOAT16 = Format(name="bfloat16", bits=16, scales="float32", floats=True)
FLOAT32 = Format(name="float32", bits=32, scales="float32", floats=True)

FORMATS = {
    format.name: format
    for format in (INT3, INT4, INT4_ZEROS, INT8, E4M3, E5M2, FLOAT16, BFLOAT16, FLOAT32)
}
"""Converted folders store only the names of these formats, so none of them may ever change."""


def whole_groups(count: int, group: int = GROUP) -> int:
    """The number of groups that cover `count` items, rounded up."""
    return -(-count // group)


def in_groups(rows: np.ndarray, group: int = GROUP) -> np.ndarray:
    """[rows, columns] as [rows, groups, group], padded with zeros."""
    if missing := -rows.shape[1] % group:
        rows = np.concatenate([rows, np.zeros((len(rows), missing), rows.dtype)], axis=1)
    return rows.reshape(len(rows), -1, group)
