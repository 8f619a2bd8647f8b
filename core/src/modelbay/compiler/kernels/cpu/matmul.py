"""Activation records times a packed matrix, with bias, activation and residual fused in.

The weights stay put: a record is unpacked once and a block of rows streams past it, while the
sums stay in the first-level cache. A single row, as in decoding, has its own copy of the loop.
"""

from collections.abc import Callable

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    branch,
    kernel,
    let,
    minimum,
    size_variable,
)
from modelbay.compiler.kernels.cpu.functions import ACTIVATIONS
from modelbay.compiler.kernels.cpu.ir import (
    aligned_stack,
    load,
    loop,
    parallel,
    prefetch,
    splat,
    stack,
    store,
)
from modelbay.compiler.kernels.cpu.records import UNPACKED_WORDS, FloatRecord, IntegerRecord, Tile
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.quantization.formats import whole_groups
from modelbay.quantization.panels import PANEL, packed_shape, record_words
from modelbay.target import ROW_BLOCK, Isa

LINE_WORDS = 16


@kernel
def matmul(isa: Isa, product: Product) -> None:
    rows, together = size_variable("rows"), product.panels_at_once
    gated, outputs = product.operation.gated, product.outputs
    shape = packed_shape(outputs * together, product.inputs, product.format, gated)
    x, matrix, bias, residual, out = arguments(
        Form.read_by(product.format).spec("x", rows, product.inputs),
        ("matrix", shape, "uint32"),
        ("bias", (shape[0] * PANEL,), "float32") if product.biased else None,
        Form.PLAIN.spec("residual", rows, outputs) if product.residual else None,
        product.form.spec("out", rows, outputs),
    )
    columns = whole_groups(outputs)
    with parallel((rows + ROW_BLOCK - 1) // ROW_BLOCK * columns) as task:
        first, column = let(task // columns * ROW_BLOCK), let(task % columns)
        count = let(minimum(ROW_BLOCK, rows - first))

        def put(row: Value, values: Value) -> None:
            if product.residual:
                values += Rows(residual, rows, outputs).get(row, column)
            Rows(out, rows, outputs, product.form).put(row, column, values)

        multiply_block(isa, product, (x, matrix, bias), column, (first, count), put)


def multiply_block(
    isa: Isa,
    product: Product,
    operands: tuple[Buffer, Buffer, Buffer],
    column: Value,
    block: tuple[Value, Value],
    put: Callable[[Value, Value], None],
) -> None:
    """Give `put` the n-th 32 outputs for each of a block of rows, which is (first, count).

    The operands are the activation records, the matrix and the bias.
    """
    (first, count), together = block, product.panels_at_once
    # The unpacked record shares a buffer with the sums. Apart, LLVM would copy it out of the loop
    # over the rows into registers that it does not have, and spill it to unaligned places.
    sums = aligned_stack(UNPACKED_WORDS + together * ROW_BLOCK * PANEL)
    with loop(together) as part:
        panel = _Panel(isa, product, *operands, let(column * together + part), first)
        at = UNPACKED_WORDS + part * ROW_BLOCK * PANEL
        branch(
            count == 1,
            lambda: panel.times_one_row(sums, at),
            lambda: panel.times_rows(sums, at, count),
        )
    with loop(count) as row:
        values = let(load(sums, UNPACKED_WORDS + row * PANEL, PANEL))
        if product.operation.activation:
            values = ACTIVATIONS[product.operation.activation](values)
        if product.operation.gated:
            values *= load(sums, UNPACKED_WORDS + (ROW_BLOCK + row) * PANEL, PANEL)
        put(first + row, values)


@attrs.frozen(eq=False)
class _Panel:
    """32 outputs of the matrix, and the block of rows that starts at `first`."""

    isa: Isa
    product: Product
    x: Buffer
    matrix: Buffer
    bias: Buffer
    number: Value
    first: Value

    def times_one_row(self, sums: Buffer, at: Value) -> None:
        registers = stack(PANEL)
        lanes = self.isa.lanes
        for column in range(0, PANEL, lanes):
            store(registers, column, self._start(column, lanes))
        with loop(self._groups) as group:
            record = self._record(group)
            for columns in record.passes(1):
                record.multiply(Tile(self.x, self._x_at(group, 1), registers, 0, 1), columns)
        for column in range(0, PANEL, lanes):
            store(sums, at + column, load(registers, column, lanes))

    def times_rows(self, sums: Buffer, at: Value, count: Value) -> None:
        with loop(count) as row:
            store(sums, at + row * PANEL, self._start(0, PANEL))
        with loop(self._groups) as group:
            record = self._record(group)
            record.unpack(sums)
            x_at, size = let(self._x_at(group, count)), record.tile_rows

            def multiply(rows: int, tiles: Value, start: Value) -> None:
                for columns in record.passes(rows):
                    with loop(tiles) as number:
                        row = start + number * rows
                        tile = Tile(self.x, x_at + row * self._words, sums, at + row * PANEL, rows)
                        record.multiply(tile, columns)

            multiply(size, count // size, 0)
            if size > 1:
                multiply(1, count % size, count // size * size)

    @property
    def _groups(self) -> int:
        return whole_groups(self.product.inputs)

    @property
    def _words(self) -> int:
        return Form.read_by(self.product.format).words

    def _x_at(self, group: Value, count: Value) -> Value:
        return (self.first * self._groups + group * count) * self._words

    def _start(self, column: int, lanes: int) -> Value:
        if self.bias is None:
            return splat(0.0, lanes)
        return load(self.bias, self.number * PANEL + column, lanes)

    def _record(self, group: Value) -> FloatRecord | IntegerRecord:
        format = self.product.format
        words = record_words(format)
        at = let((self.number * self._groups + group) * words)
        for line in range(0, words, LINE_WORDS):
            prefetch(self.matrix, at + line + self.isa.prefetch_bytes // 4)
        kind = IntegerRecord if format.integer_products else FloatRecord
        return kind(self.isa, format, self.matrix, at)
