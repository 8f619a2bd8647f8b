"""Rows of an embedding, read from panels so that a tied head can share them."""

from modelbay.compiler.kernels.builder import (
    arguments,
    kernel,
    let,
    maximum,
    minimum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu.decode import PARTS, Piece
from modelbay.compiler.kernels.gpu.ir import for_each, narrow, store
from modelbay.quantization.formats import GROUP, Format
from modelbay.quantization.panels import PANEL, packed_shape
from modelbay.target import Gpu


@kernel
def lookup(gpu: Gpu, count: int, width: int, format: Format) -> None:
    rows = size_variable("rows")
    shape = _, groups, _ = packed_shape(count, width, format, gated=False)
    ids, matrix, out = arguments(
        ("ids", (rows,), "int32"), ("packed", shape, "uint32"), Form.PLAIN.spec("out", rows, width)
    )
    with for_each(narrow(rows), groups, 2, PARTS) as (row, group, half, part):
        chosen = let(minimum(maximum(ids[row], 0), count - 1))
        record, quad = let(chosen // PANEL * groups + group), let(chosen % PANEL // 4)
        outputs = Piece(gpu, format, matrix, record, quad, part).run(half).weights()
        for step in range(4):
            value, column = outputs[0][step], let(group * GROUP + half * 16 + part * 4 + step)
            for output in range(1, 4):
                value = select(chosen % 4 == output, outputs[output][step], value)
            with when(column < width):
                store(out, row * width + column, value)
