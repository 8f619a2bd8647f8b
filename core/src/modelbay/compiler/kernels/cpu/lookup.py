"""Embedding lookup. It reads a matmul's packed layout, so a tied output head shares the weights."""

from modelbay.compiler.kernels.builder import (
    Value,
    arguments,
    kernel,
    let,
    maximum,
    minimum,
    size_variable,
)
from modelbay.compiler.kernels.cpu.decode import Decoder, RecordReader, row_factors
from modelbay.compiler.kernels.cpu.ir import for_each_row, index, load, loop, splat, stack, store
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.packed import PanelPlace
from modelbay.quantization.formats import GROUP
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL

_LANES = 8


@kernel
def lookup(packing: Packing) -> None:
    rows, width = size_variable("rows"), packing.inputs
    ids, matrix, out = arguments(
        ("ids", (rows,), "int32"),
        ("packed", packing.shape, "uint32"),
        Form.PLAIN.spec("out", rows, width),
    )

    def emit_row(row: Value) -> None:
        chosen = let(minimum(maximum(index(load(ids, row)), 0), packing.outputs - 1))
        place, output = PanelPlace(packing, 0, let(chosen // PANEL), 0), let(chosen % PANEL)
        factor = splat(let(row_factors(matrix, place, output, 1)), GROUP)
        with loop(packing.groups) as group:
            values, neighbours = stack(GROUP), stack(_LANES)
            store(values, 0, splat(-0.0, GROUP))  # Adding to it keeps even the sign of a zero.
            for section in packing.sections:
                with place.if_in(section):
                    record = RecordReader.at(matrix, place, section, group, _LANES)
                    decoder = Decoder(record, let(output // _LANES * _LANES))
                    with loop(GROUP) as step:
                        store(neighbours, 0, decoder.weights(step))
                        store(values, step, load(values, step) + load(neighbours, output % _LANES))
            CpuRows(out, rows, width).put(row, group, load(values, 0, GROUP) * factor)

    for_each_row(rows, emit_row)
