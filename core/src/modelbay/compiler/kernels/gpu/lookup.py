"""Embedding lookup. It reads a matmul's packed layout, so a tied output head shares the weights."""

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
from modelbay.compiler.kernels.gpu.decode import PARTS, ThreadShare, row_factor
from modelbay.compiler.kernels.gpu.ir import for_each, narrow, store
from modelbay.compiler.kernels.packed import PanelPlace
from modelbay.quantization.formats import GROUP
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL
from modelbay.target import Gpu


@kernel
def lookup(gpu: Gpu, packing: Packing) -> None:
    rows, width = size_variable("rows"), packing.inputs
    ids, matrix, out = arguments(
        ("ids", (rows,), "int32"),
        ("packed", packing.shape, "uint32"),
        Form.PLAIN.spec("out", rows, width),
    )
    with for_each(narrow(rows), packing.groups, 2, PARTS) as (row, group, half, part):
        chosen = let(minimum(maximum(ids[row], 0), packing.outputs - 1))
        place, quad = PanelPlace(packing, 0, let(chosen // PANEL), 0), let(chosen % PANEL // 4)
        outputs = ThreadShare(gpu, matrix, place, group, quad, part).run(half).weights()
        factor = let(row_factor(matrix, place, chosen % PANEL))
        for step in range(4):
            value, column = outputs[0][step], let(group * GROUP + half * 16 + part * 4 + step)
            for output in range(1, 4):
                value = select(chosen % 4 == output, outputs[output][step], value)
            with when(column < width):
                store(out, row * width + column, value * factor)
