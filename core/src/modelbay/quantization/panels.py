"""The layout in which the CPU kernels read a matrix. It is the same for every instruction set.

A matrix is uint32 [panel][group][word]. A panel is 32 outputs, a group 32 inputs, and the words of
one (panel, group) are a record. A vector lane is always an output, so nothing is summed across
lanes. With `n` the output within its panel:

    int4     word 32j + n, j < 4: byte b holds input 4j + b in its low half and input 16 + 4j + b
             in its high half, both plus 8. Then the 32 float16 scales.
    int8     word 32j + n, j < 8: byte b holds input 4j + b, plus 128. Then the scales.
    floats   [input][n].

Sizes are padded with zeros to whole records. The panels of a gated matrix alternate: the gate's,
then the value's. A stack of matrices, one for each expert, is packed one after another.
"""

from collections.abc import Iterator

import numpy as np

from modelbay.quantization.formats import (
    GROUP,
    Format,
    Quantized,
    in_groups,
    quantize,
    whole_groups,
)
from modelbay.target import ROW_BLOCK

PANEL = 32


def record_words(format: Format) -> int:
    return PANEL * format.group_bytes // 4


def panel_count(rows: int, gated: bool, stack: int = 1) -> int:
    parts = stack * (2 if gated else 1)
    return parts * whole_groups(rows // parts)


def packed_shape(
    rows: int, columns: int, format: Format, gated: bool, stack: int = 1
) -> tuple[int, int, int]:
    return panel_count(rows, gated, stack), whole_groups(columns), record_words(format)


def panel_rows(rows: int, gated: bool, stack: int = 1) -> Iterator[tuple[int, int]]:
    """The range of a matrix's rows that each panel holds, in the order of the panels."""
    each = rows // stack
    part = each // 2 if gated else each
    for first in range(0, rows, each):
        for start in range(0, part, PANEL):
            for offset in range(first, first + each, part):
                yield offset + start, offset + min(start + PANEL, part)


def pack(rows: np.ndarray, format: Format) -> np.ndarray:
    """float32 rows, a whole number of panels, as their records."""
    panels = len(rows) // PANEL
    if not format.is_integer:
        values = in_groups(rows.astype(format.value)).reshape(panels, PANEL, -1, GROUP)
        records = np.ascontiguousarray(values.transpose(0, 2, 3, 1))
        return records.reshape(panels, -1, GROUP * PANEL).view(np.uint32)
    return pack_codes(quantize(rows, format), format)


def pack_codes(quantized: Quantized, format: Format) -> np.ndarray:
    panels = len(quantized.codes) // PANEL
    codes: np.ndarray = quantized.codes.view(np.uint8) + np.uint8(2 ** (format.bits - 1))
    if format is Format.INT4:
        codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    groups = codes.shape[1]
    words: np.ndarray = (
        np.ascontiguousarray(codes).view(np.uint32).reshape(panels, PANEL, groups, -1)
    )
    words = words.transpose(0, 2, 3, 1).reshape(panels, groups, -1)
    scales = quantized.scales.reshape(panels, PANEL, groups).transpose(0, 2, 1)
    return np.concatenate([words, np.ascontiguousarray(scales).view(np.uint32)], axis=2)


def read_records(records: np.ndarray) -> np.ndarray:
    """The float32 rows that a kernel's int8 activation records stand for."""
    blocks = np.split(records, range(ROW_BLOCK, len(records), ROW_BLOCK))
    words = np.concatenate([block.reshape(-1, len(block), 10).swapaxes(0, 1) for block in blocks])
    codes, scales = (np.ascontiguousarray(part) for part in (words[..., :8], words[..., 9:]))
    return (codes.view(np.int8) * scales.view(np.float32)).reshape(len(records), -1)
