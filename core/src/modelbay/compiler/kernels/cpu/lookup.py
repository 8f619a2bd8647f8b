"""Rows of an embedding, read from panels so that a tied head can share them."""

from modelbay.compiler.kernels.cpu.ir import (
    Buffer,
    Value,
    arguments,
    bits,
    cast,
    for_each_row,
    index,
    kernel,
    let,
    load,
    loop,
    maximum,
    minimum,
    size_variable,
    splat,
    stack,
    store,
)
from modelbay.compiler.kernels.cpu.rows import Form, Rows
from modelbay.quantization.formats import GROUP, Format
from modelbay.quantization.panels import PANEL, packed_shape


@kernel
def lookup(count: int, width: int, format: Format) -> None:
    rows = size_variable("rows")
    shape = _, groups, words = packed_shape(count, width, format, gated=False)
    ids, matrix, out = arguments(
        ("ids", (rows,), "int32"), ("matrix", shape, "uint32"), Form.PLAIN.spec("out", rows, width)
    )

    def emit_row(row: Value) -> None:
        chosen = let(minimum(maximum(index(load(ids, row)), 0), count - 1))
        with loop(groups) as group:
            record = let((chosen // PANEL * groups + group) * words)
            values = _column(matrix, record, chosen % PANEL, format)
            Rows(out, rows, width).put(row, group, values)

    for_each_row(rows, emit_row)


def _column(matrix: Buffer, record: Value, output: Value, format: Format) -> Value:
    """The 32 weights that one output has in a record."""
    if format is Format.FLOAT32:
        return bits("float32x32", load(matrix, record + output, GROUP, stride=PANEL))
    if format is Format.FLOAT16:
        return _halves(load(matrix, record + output // 2, GROUP, stride=PANEL // 2), output, GROUP)
    words = format.bits
    stored = let(bits(f"uint8x{4 * words}", load(matrix, record + output, words, stride=PANEL)))
    codes = stack(GROUP, "uint8")
    if format is Format.INT8:
        store(codes, 0, stored)
    else:
        store(codes, 0, stored & splat(15, 16, "uint8"))
        store(codes, 16, stored >> splat(4, 16, "uint8"))
    scale = _halves(load(matrix, record + words * PANEL + output // 2), output, 1)
    offset = splat(2.0 ** (format.bits - 1), GROUP)
    return (cast(load(codes, 0, GROUP), "float32") - offset) * splat(scale, GROUP)


def _halves(words: Value, output: Value, lanes: int) -> Value:
    """The float16 that belongs to `output` in each word, as float32."""
    half = cast(words >> splat((output % 2 * 16).astype("uint32"), lanes), "uint16")
    return cast(bits("float16" + (f"x{lanes}" if lanes > 1 else ""), half), "float32")
