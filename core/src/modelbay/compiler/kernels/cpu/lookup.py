"""Rows of an embedding, read from panels so that a tied head can share them."""

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    maximum,
    minimum,
    size_variable,
)
from modelbay.compiler.kernels.cpu.decode import Decoder
from modelbay.compiler.kernels.cpu.ir import for_each_row, index, load, loop, stack, store
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form
from modelbay.quantization.formats import GROUP, Format
from modelbay.quantization.panels import PANEL, packed_shape

_LANES = 8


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
    decoder = Decoder(format, matrix, record, let(output // _LANES * _LANES), _LANES)
    neighbours, values = stack(_LANES), stack(GROUP)
    with loop(GROUP) as step:
        store(neighbours, 0, decoder.weights(step))
        store(values, step, load(neighbours, output % _LANES))
    return load(values, 0, GROUP)
