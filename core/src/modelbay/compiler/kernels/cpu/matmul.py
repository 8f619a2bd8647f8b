"""Activations times a packed matrix, with bias, activation and residual fused in.

The kernel is weight-stationary: it unpacks a weight record once and streams a block of rows past
it, while the sums stay in the L1 cache. A single row, as in decode, has its own copy of the loop.
"""

from collections.abc import Callable, Sequence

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
    when,
)
from modelbay.compiler.kernels.cpu.decode import RecordReader, row_factors
from modelbay.compiler.kernels.cpu.functions import FUNCTIONS
from modelbay.compiler.kernels.cpu.ir import (
    aligned_stack,
    fma,
    for_each_row,
    heap,
    load,
    loop,
    parallel,
    prefetch,
    splat,
    stack,
    store,
)
from modelbay.compiler.kernels.cpu.low_rank import add_low_rank, prefetch_low_rank
from modelbay.compiler.kernels.cpu.records import UNPACKED_WORDS, FloatRecord, IntegerRecord, Tile
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.packed import PanelPlace
from modelbay.compiler.kernels.program import evaluate
from modelbay.layers.operations import Project
from modelbay.quantization.panels import Packing, Section
from modelbay.quantization.records import PANEL, block_records, block_words
from modelbay.target import ROW_BLOCK, Isa

LINE_WORDS = 16


@kernel
def matmul(isa: Isa, product: Product) -> None:
    rows, packing = size_variable("rows"), product.matrix
    outputs, columns = packing.outputs, packing.columns
    x, matrix, bias, residual, *low_rank, out = arguments(
        Form.read_by(packing).spec("x", rows, packing.inputs),
        *product.matrix_specs(),
        Form.PLAIN.spec("residual", rows, outputs) if product.residual else None,
        *product.low_rank_specs(rows),
        product.form.spec("out", rows, outputs),
    )
    with parallel((rows + ROW_BLOCK - 1) // ROW_BLOCK * columns) as task:
        first, column = let(task // columns * ROW_BLOCK), let(task % columns)
        count, result = (
            let(minimum(ROW_BLOCK, rows - first)),
            CpuRows(out, rows, outputs, product.form),
        )
        # Quantizing the result gets a loop of its own. Together with the activation, the dependency
        # chain would be too long for the processor to overlap the rows.
        unrounded = aligned_stack(ROW_BLOCK * PANEL) if product.form.is_int8 else None

        def put(row: Value, sums: Sequence[Value]) -> None:
            if product.low_rank:
                sums = add_low_rank(product, low_rank, row, column, sums)
            values = apply_activation(product.operation, sums)
            if product.residual:
                values += CpuRows(residual, rows, outputs).get(row, column)
            if unrounded is None:
                result.put(row, column, values)
            else:
                store(unrounded, (row - first) * PANEL, values)

        if product.low_rank:
            prefetch_low_rank(product, low_rank, (first, count), column)
        multiply_block(isa, packing, (x, matrix, bias), (0, column), (first, count), put)
        if unrounded is not None:
            with loop(count) as row:
                result.put(first + row, column, load(unrounded, row * PANEL, PANEL), (first, count))


@kernel
def head_matmul(isa: Isa, product: Product) -> None:
    """Plain rows [heads * inputs] times a stack that has a matrix for each head.

    The result must be plain too, unless a head's outputs fill whole panels.
    """
    rows, packing = size_variable("rows"), product.matrix
    heads, outputs, columns = packing.stack, packing.outputs, packing.columns
    x, matrix, bias, out = arguments(
        Form.PLAIN.spec("x", rows, heads * packing.inputs),
        *product.matrix_specs(),
        product.form.spec("out", rows, heads * outputs),
    )
    form = Form.read_by(packing)
    _, (_, words), dtype = form.spec("records", rows, packing.inputs)
    records = CpuRows(heap(heads * rows * words, dtype), heads * rows, packing.inputs, form)

    def block_at(head: Value, first: Value) -> tuple[Value, Value]:
        return let(head * rows + first), let(minimum(ROW_BLOCK, rows - first))

    def sort_by_head(row: Value) -> None:
        with loop(heads) as head, loop(packing.groups) as group:
            values = CpuRows(x, rows * heads, packing.inputs).get(row * heads + head, group)
            records.put(head * rows + row, group, values, block_at(head, row - row % ROW_BLOCK))

    for_each_row(rows, sort_by_head)
    with parallel((rows + ROW_BLOCK - 1) // ROW_BLOCK * heads * columns) as task:
        head, column = let(task // columns % heads), let(task % columns)
        block = block_at(head, task // (heads * columns) * ROW_BLOCK)

        def put(place: Value, sums: Sequence[Value]) -> None:
            row, values = let(place - head * rows), apply_activation(product.operation, sums)
            if product.form is Form.PLAIN:
                CpuRows(out, rows * heads, outputs).put(row * heads + head, column, values)
            else:
                assert outputs % PANEL == 0
                whole = CpuRows(out, rows, heads * outputs, product.form)
                whole.put(row, head * columns + column, values)

        multiply_block(isa, packing, (records.buffer, matrix, bias), (head, column), block, put)


def apply_activation(operation: Project, sums: Sequence[Value]) -> Value:
    return evaluate(operation.formula, sums, FUNCTIONS, lambda number: splat(number, PANEL))


def multiply_block(
    isa: Isa,
    packing: Packing,
    operands: tuple[Buffer, Buffer, Buffer],
    outputs: tuple[Value, Value],
    block: tuple[Value, Value],
    put: Callable[[Value, Sequence[Value]], None],
) -> None:
    """Multiply a block of rows by one column of panels, and call `put(row, sums)` for each row.

    `sums` is one vector of 32 outputs, or two (gate, value) if the matrix is gated. `operands` is
    (activation records, matrix, bias), `outputs` is (matrix in the stack, column), and `block` is
    (first row, count).
    """
    (first, count), sides = block, range(packing.sides)
    # The unpacked record shares a buffer with the sums. Otherwise LLVM would hoist its loads out of
    # the loop over the rows, run out of registers, and spill them to unaligned addresses.
    sums = aligned_stack(UNPACKED_WORDS + (packing.sides + 1) * ROW_BLOCK * PANEL)
    with loop(packing.sides) as side:
        panel = _Panel(isa, *operands, PanelPlace(packing, *outputs, side), first)
        at = UNPACKED_WORDS + side * ROW_BLOCK * PANEL
        branch(
            count == 1,
            lambda: panel.times_one_row(sums, at),
            lambda: panel.times_rows(sums, at, count),
        )
    places = (PanelPlace(packing, *outputs, side) for side in sides)
    factors = [let(row_factors(operands[1], place, 0, PANEL)) for place in places]
    with loop(count) as row:
        own = (load(sums, UNPACKED_WORDS + (n * ROW_BLOCK + row) * PANEL, PANEL) for n in sides)
        put(first + row, [let(each * factor) for each, factor in zip(own, factors, strict=True)])


@attrs.frozen(eq=False)
class _Panel:
    """The product of one panel (32 outputs) and the block of rows that starts at `first`."""

    isa: Isa
    x: Buffer
    matrix: Buffer
    bias: Buffer
    place: PanelPlace
    first: Value

    def times_one_row(self, sums: Buffer, at: Value) -> None:
        registers, of_block, lanes = stack(PANEL), stack(PANEL), self.isa.lanes
        for column in range(0, PANEL, lanes):
            store(registers, column, self._start(column, lanes))
            store(of_block, column, splat(0.0, lanes))
        for section in self.place.packing.sections:
            with self.place.if_in(section), loop(self.place.packing.groups) as group:
                record = self._record(section, group)
                own = of_block if record.sums_by_block else registers
                for columns in record.passes(1):
                    record.multiply(Tile(self.x, self._x_at(group, 1), own, 0, 1), columns)
                self._end_block(record, group, 1, (of_block, 0), (registers, 0))
        for column in range(0, PANEL, lanes):
            store(sums, at + column, load(registers, column, lanes))

    def times_rows(self, sums: Buffer, at: Value, count: Value) -> None:
        start = let(self._start(0, PANEL))
        with loop(count) as row:
            store(sums, at + row * PANEL, start)
        for section in self.place.packing.sections:
            with self.place.if_in(section), loop(self.place.packing.groups) as group:
                self._add_record(section, group, sums, at, count)

    def _add_record(
        self, section: Section, group: Value, sums: Buffer, at: Value, count: Value
    ) -> None:
        record = self._record(section, group)
        total, of_block = at, UNPACKED_WORDS + self.place.packing.sides * ROW_BLOCK * PANEL
        if record.sums_by_block:
            at = of_block
            with when(group == 0), loop(count) as row:
                store(sums, at + row * PANEL, splat(0.0, PANEL))
        x_at, size, first = let(self._x_at(group, count)), record.tile_rows, record.first_rows

        def tile(row: Value, rows: int) -> Tile:
            return Tile(self.x, x_at + row * self._form.words, sums, at + row * PANEL, rows)

        def multiply(rows: int, tiles: Value, start: Value) -> None:
            for columns in record.passes(rows):
                with loop(tiles) as number:
                    record.multiply(tile(start + number * rows, rows), columns)

        record.unpack(sums, tile(0, first))
        multiply(size, count // size - first // size, first)
        if size > 1:
            multiply(1, count % size, count // size * size)
        self._end_block(record, group, count, (sums, of_block), (sums, total))

    def _end_block(
        self,
        record: FloatRecord | IntegerRecord,
        group: Value,
        rows: Value,
        of_block: tuple[Buffer, Value],
        total: tuple[Buffer, Value],
    ) -> None:
        """After the last record of a block of weights, scale the block's sums into the total.

        `of_block` and `total` are each (buffer, offset).
        """
        if not isinstance(record, IntegerRecord) or not record.sums_by_block:
            return
        lanes, last = self.isa.lanes, block_records(record.format) - 1
        with when((record.record.number == last) | (group == self.place.packing.groups - 1)):
            scales = {column: let(record.block_scales(column)) for column in range(0, PANEL, lanes)}
            with loop(rows) as row:
                for column, scale in scales.items():
                    part, whole = ((b, at + row * PANEL + column) for b, at in (of_block, total))
                    store(*whole, fma(load(*part, lanes), scale, load(*whole, lanes)))
                    store(*part, splat(0.0, lanes))

    @property
    def _form(self) -> Form:
        return Form.read_by(self.place.packing)

    def _x_at(self, group: Value, count: Value) -> Value:
        return (self.first * self.place.packing.groups + group * count) * self._form.words

    def _start(self, column: int, lanes: int) -> Value:
        """The sums' initial value: the bias, divided by the `row_factors` that apply at the end."""
        if self.bias is None:
            return splat(0.0, lanes)
        bias = load(self.bias, self.place.number * PANEL + column, lanes)
        return bias * row_factors(self.matrix, self.place, column, lanes, inverse=True)

    def _record(self, section: Section, group: Value) -> FloatRecord | IntegerRecord:
        """The micro-kernel for a group's record. It also prefetches the weights further on."""
        record = RecordReader.at(self.matrix, self.place, section, group, self.isa.lanes)
        words, records = block_words(section.format), block_records(section.format)
        share = -(-words // records)
        # A block's scales lie at its end, and its first record needs them.
        ahead = self.isa.prefetch_bytes // 4 + words - share
        for line in range(0, share, LINE_WORDS):
            prefetch(self.matrix, record.block + record.number * share + line + ahead)
        if self._form.is_int8:
            return IntegerRecord(self.isa, record, self._form)
        return FloatRecord(self.isa, record)
