"""How the codes and scales of 32 outputs lie in memory. It is the same for every target.

A record is 32 outputs times 32 inputs. A block is the fewest records that share no scale with
another: one for `int4`, eight for a format with blocks of 256. It is a few fields, each
[row][output], so a vector lane or a GPU's thread is always an output.

    codes            For each record in turn. Floats have a row for each input. Integers are made
                     unsigned and split into planes of 8, 4, 2 and 1 bits, the low bits first. A
                     plane of w bits has w rows of words, and input 4s + b lies in byte b of row
                     s % w, at bit s // w * w. A shift and a mask thus give four inputs as bytes.
    scales           A row for each group. Integer scales take a byte, and so does e8m0.
    zeros            As float16, and made unsigned as the codes are.
    minimums         As the scales.
    block_scales     One row, and so has `block_minimums`.

An output whose bytes are all zero has zero weights, in every format.
"""

import functools
import itertools
import math

import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, in_groups, whole_groups
from modelbay.target import ROW_BLOCK

PANEL = 32
"""The number of outputs in a record."""
_SCALE_DTYPES = {"float16": "f2", "float32": "f4", "e8m0": "u1"}


def block_records(format: Format) -> int:
    """The number of records in a block."""
    return math.lcm(format.block or format.group, GROUP) // GROUP


def planes(format: Format) -> list[tuple[int, int]]:
    """For each bit plane: its width, and its lowest bit in the code, which is also its first
    row."""
    widths = [width for width in (8, 4, 2, 1) if format.bits & width]
    return [(width, sum(widths[:number])) for number, width in enumerate(widths)]


@functools.cache
def block_dtype(format: Format) -> np.dtype:
    """The structured dtype of one block, with the fields that the module's docstring lists."""
    records, outer = block_records(format), _SCALE_DTYPES[format.scales]
    groups = records * GROUP // format.group
    scales, minimums = (
        ("i1" if format.signed_scales else "u1", "u1") if format.block else [outer] * 2
    )
    codes = (f"u{format.bits // 8}", GROUP) if format.floats else ("u4", records * format.bits)
    fields = {
        "codes": codes,
        "scales": format.has_codes and (scales, groups),
        "zeros": format.zeros and ("f2", groups),
        "minimums": format.minimums and (minimums, groups),
        "block_scales": format.block > 0 and (outer, 1),
        "block_minimums": format.block > 0 and format.minimums and (outer, 1),
    }
    return np.dtype([(name, has[0], (has[1], PANEL)) for name, has in fields.items() if has])


def block_words(format: Format) -> int:
    return block_dtype(format).itemsize // 4


def field_word(format: Format, field: str) -> int:
    """The word of a block at which a field begins."""
    return dict(block_dtype(format).fields or {})[field][1] // 4


def field_dtype(format: Format, field: str) -> np.dtype:
    return block_dtype(format)[field].base


def pack(rows: Quantized, places: np.ndarray, panels: int) -> np.ndarray:
    """Pack rows into uint32 [panel, block, word]. Row n becomes the output `places[n]`."""
    fields = _fields(rows)
    blocks = np.empty((panels, fields["codes"].shape[1]), block_dtype(rows.format))
    in_place = np.array_equal(places, np.arange(panels * PANEL))
    for name, values in fields.items():
        padded = values
        if not in_place:
            padded = np.zeros((panels * PANEL, *values.shape[1:]), values.dtype)
            padded[places] = values
        blocks[name] = padded.reshape(panels, PANEL, *values.shape[1:]).transpose(0, 2, 3, 1)
    return blocks.view(np.uint32).reshape(*blocks.shape, -1)


def _fields(rows: Quantized) -> dict[str, np.ndarray]:
    """Each field as [output, block, row of the field]."""
    format, count = rows.format, len(rows.codes)
    inputs = block_records(format) * GROUP
    blocks = whole_groups(rows.codes.shape[1], inputs)
    codes = in_groups(rows.codes, inputs).view(f"u{rows.codes.itemsize}")
    fields = {"codes": codes if format.floats else _planes(codes + np.uint8(format.offset), format)}
    starts = np.arange(0, blocks * inputs, format.group)
    for name, values in rows.arrays().items():
        if name in ("scales", "zeros", "minimums"):
            own = values[:, np.minimum(starts // rows.group, values.shape[1] - 1)]
            fields[name] = own.reshape(count, blocks, -1)
        elif name.startswith("block_"):
            fields[name] = values[..., None]
    if format.zeros:
        fields["zeros"] = fields["zeros"].astype(np.float16) + format.offset
    if format.scales == "e8m0":
        fields["scales"] = to_e8m0(fields["scales"])
    return fields


def _planes(codes: np.ndarray, format: Format) -> np.ndarray:
    """Unsigned bytes [output, block, input] as words [output, block, row]."""
    fours = np.ascontiguousarray(codes).view(np.uint32)
    if format.bits == 8:
        return fours
    # Four inputs at a time, since NumPy is slow along a short last axis.
    steps = fours.reshape(-1, GROUP // 4).T
    rows = np.zeros((format.bits, steps.shape[1]), np.uint32)
    for (width, low), (step, words) in itertools.product(planes(format), enumerate(steps)):
        part = words >> low & (2**width - 1) * 0x01010101 if width < format.bits else words
        rows[low + step % width] |= part << step // width * width
    return rows.T.reshape(*codes.shape[:2], -1)


def to_e8m0(scales: np.ndarray) -> np.ndarray:
    """Powers of two as float32's exponent bits. The byte 0 stands for zero."""
    return (scales.astype(np.float32).view(np.uint32) >> 23).astype(np.uint8)


def from_e8m0(exponents: np.ndarray) -> np.ndarray:
    return (exponents.astype(np.uint32) << 23).view(np.float32)


def read_activations(records: np.ndarray, words: int = 10) -> np.ndarray:
    """Decode a CPU kernel's int8 activation records, of `words` words each, to float32 rows."""
    blocks = np.split(records, range(ROW_BLOCK, len(records), ROW_BLOCK))
    rows = np.concatenate([block.reshape(-1, len(block), words).swapaxes(0, 1) for block in blocks])
    codes, scales = (np.ascontiguousarray(part) for part in (rows[..., :8], rows[..., 9:10]))
    return (codes.view(np.int8) * scales.view(np.float32)).reshape(len(records), -1)
