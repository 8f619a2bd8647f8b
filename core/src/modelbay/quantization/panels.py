"""The layout in which kernels read a matrix. It is the same for every target.

A matrix is uint32 [panel][group][word]. A panel is 32 outputs, a group 32 inputs, and the words of
one (panel, group) are a record. A record is a few fields, each [row][output], so a vector lane or
a GPU's thread is always an output. For one output, `codes` holds:

    int4, int4_zeros   4 words: byte b of word j has input 4j + b in its low half and input
                       16 + 4j + b in its high half, both plus 8. `zeros` are plus 8 too.
    int8               8 words: byte b of word j has input 4j + b, plus 128.
    int3               3 words of codes plus 4: words 0 and 1 have the low two bits of inputs 0 to
                       15 and 16 to 31, and word 2 has each input's high bit. Its groups of 40
                       straddle records, so there are two scales. Their sign bits s and t are not
                       signs: the first 8 * (1 + s + 2t) inputs take the first scale.
    the others         32 values.

Sizes are padded with zeros to whole records. The panels of a gated matrix alternate: the gate's,
then the value's. A stack of matrices, one for each expert, is packed one after another.
"""

import functools
from collections.abc import Iterator

import numpy as np

from modelbay.quantization.formats import GROUP, Format, Quantized, in_groups, whole_groups
from modelbay.target import ROW_BLOCK

PANEL = 32


@functools.cache
def record_dtype(format: Format) -> np.dtype:
    if not format.startswith("int"):
        fields = [("codes", f"u{format.bits // 8}", GROUP)]
        fields += [("scales", "f4", 1)] if format.is_float8 else []
    else:
        fields = [("codes", "u4", format.bits), ("scales", "f2", 2 if format.bits == 3 else 1)]
        fields += [("zeros", "f2", 1)] if format is Format.INT4_ZEROS else []
    return np.dtype([(name, dtype, (rows, PANEL)) for name, dtype, rows in fields])


def record_words(format: Format) -> int:
    return record_dtype(format).itemsize // 4


def field_word(format: Format, field: str) -> int:
    """The word of a record at which a field begins."""
    return dict(record_dtype(format).fields or {})[field][1] // 4


def bits_in_memory(format: Format) -> float:
    """For each weight, scales included."""
    return record_words(format) * 32 / (PANEL * GROUP)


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


def pack(rows: np.ndarray | Quantized, format: Format) -> np.ndarray:
    """Floats or codes as their records. The last panel is padded."""
    if isinstance(rows, Quantized):
        fields = _coded_fields(rows, format)
    else:
        fields = {"codes": in_groups(rows.astype(format.dtype)).view(f"u{format.bits // 8}")}
    count, groups, _ = fields["codes"].shape
    records = np.empty((whole_groups(count, PANEL), groups), record_dtype(format))
    for name, values in fields.items():
        padded = np.pad(values, ((0, -count % PANEL), (0, 0), (0, 0))) if count % PANEL else values
        records[name] = padded.reshape(len(records), PANEL, groups, -1).transpose(0, 2, 3, 1)
    return records.view(np.uint32).reshape(len(records), groups, -1)


def _coded_fields(rows: Quantized, format: Format) -> dict[str, np.ndarray]:
    """Each field as [output, record, row of the field]."""
    codes: np.ndarray = in_groups(rows.codes).view(np.uint8)
    starts = np.arange(codes.shape[1]) * GROUP
    own = (starts // rows.group)[:, None]
    fields = {"codes": codes, "scales": rows.scales[:, own]}
    if format.is_float8:
        return fields
    codes = codes + np.uint8(2 ** (format.bits - 1))
    if format is Format.INT3:
        planes = np.stack([codes & 1, codes & 2], axis=-1).reshape(*codes.shape[:2], -1), codes & 4
        codes = np.packbits(np.concatenate(planes, axis=-1), axis=-1, bitorder="little")
        both = np.minimum(own + np.arange(2), rows.scales.shape[1] - 1)
        eighths = np.minimum(rows.group - starts % rows.group, GROUP) // 8 - 1
        signs = np.where(np.stack([eighths & 1, eighths & 2], axis=1), -1, 1).astype(np.float16)
        fields["scales"] = np.copysign(rows.scales[:, both].astype(np.float16), signs)
    elif format.bits == 4:
        codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
    if rows.zeros is not None:
        fields["zeros"] = rows.zeros[:, own] + 8
    return fields | {"codes": np.ascontiguousarray(codes).view(np.uint32)}


def read_records(records: np.ndarray) -> np.ndarray:
    """The float32 rows that a kernel's int8 activation records stand for."""
    blocks = np.split(records, range(ROW_BLOCK, len(records), ROW_BLOCK))
    words = np.concatenate([block.reshape(-1, len(block), 10).swapaxes(0, 1) for block in blocks])
    codes, scales = (np.ascontiguousarray(part) for part in (words[..., :8], words[..., 9:]))
    return (codes.view(np.int8) * scales.view(np.float32)).reshape(len(records), -1)
