"""A mixture of experts: sort the rows by expert, multiply block by block, and sum the results.

A slot is one token's use of one expert. An expert's slots are made contiguous and cut into blocks,
so the ordinary matmul runs on them, and an expert that no token chose is never read.
"""

from collections.abc import Sequence

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    minimum,
    size_variable,
)
from modelbay.compiler.kernels.cpu.formulas import as_index
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    aligned_stack,
    fma,
    for_each_row,
    heap,
    index,
    load,
    loop,
    parallel,
    splat,
    stack,
    store,
)
from modelbay.compiler.kernels.cpu.matmul import apply_activation, multiply_block
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.forms import Form, Product, expert_specs
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.target import ROW_BLOCK, Isa

INPUT_FORM = Form.FLOAT_RECORDS
"""The router reads this form too, so the norm before them writes its result only once."""


@kernel
def experts(isa: Isa, chosen: int, up: Product, down: Product) -> None:
    rows, width, count = size_variable("rows"), up.matrix.inputs, up.matrix.stack
    x, routing, up_matrix, down_matrix, up_bias, down_bias, residual, out = arguments(
        *expert_specs(rows, chosen, up, down, INPUT_FORM)
    )
    slots = let(rows * chosen)
    choices = heap(slots, "int64")
    with loop(slots) as slot:
        store(choices, slot, as_index(load(routing, slot + slot // chosen * chosen), count))
    plan = _sort_by_expert(count, choices, slots)

    def scratch(form: Form, columns: int) -> CpuRows:
        _, (_, words), dtype = form.spec("scratch", slots, columns)
        return CpuRows(heap(slots * words, dtype), slots, columns, form)

    inputs, results = scratch(Form.read_by(up.matrix), width), scratch(Form.FLOAT_RECORDS, width)
    hidden = scratch(Form.read_by(down.matrix), down.matrix.inputs)

    def scatter(row: Value) -> None:
        """Quantize a token's row once, and copy it to each of its slots."""
        _, (_, words), dtype = inputs.form.spec("rounded", 1, width)
        rounded = CpuRows(stack(words, dtype), index(1), width, inputs.form)
        with loop(whole_groups(width)) as group:
            rounded.put(index(0), group, CpuRows(x, rows, width, INPUT_FORM).get(row, group))
        with loop(chosen, start=row * chosen) as slot:
            place, block = plan.slot(slot)
            with loop(whole_groups(width)) as group:
                inputs.put_stored(place, group, rounded.get_stored(index(0), group), block)

    def multiply(
        source: CpuRows, product: Product, matrix: Buffer, bias: Buffer, into: CpuRows
    ) -> None:
        columns = product.matrix.columns
        with parallel(plan.block_count * columns) as task:
            (expert, first, count), column = plan.block(task // columns), let(task % columns)

            def put(row: Value, sums: Sequence[Value]) -> None:
                into.put(row, column, apply_activation(product.operation, sums), (first, count))

            operands = (source.buffer, matrix, bias)
            multiply_block(isa, product.matrix, operands, (expert, column), (first, count), put)

    def add_up(row: Value) -> None:
        totals = aligned_stack(whole_groups(width) * GROUP)
        with loop(whole_groups(width)) as group:
            store(totals, group * GROUP, splat(0.0, GROUP))
        with loop(chosen, start=row * chosen) as slot:
            place, block = plan.slot(slot)
            weight = let(splat(load(routing, slot + (row + 1) * chosen), GROUP))
            with loop(whole_groups(width)) as group:
                total = load(totals, group * GROUP, GROUP)
                store(totals, group * GROUP, fma(results.get(place, group, block), weight, total))
        with loop(whole_groups(width)) as group:
            total = load(totals, group * GROUP, GROUP)
            if down.residual:
                total += CpuRows(residual, rows, width).get(row, group)
            CpuRows(out, rows, width).put(row, group, total)

    for_each_row(rows, scatter)
    multiply(inputs, up, up_matrix, up_bias, hidden)
    multiply(hidden, down, down_matrix, down_bias, results)
    for_each_row(rows, add_up)


@attrs.frozen(eq=False)
class _SortedSlots:
    """The slots sorted by expert, and cut into blocks of up to `ROW_BLOCK` rows."""

    places: Buffer
    """Each slot's row once sorted by expert."""
    blocks_of: Buffer
    """Each slot's block."""
    blocks: Buffer
    block_count: Value

    def block(self, number: Value) -> tuple[Value, Value, Value]:
        """A block's (expert, first row, number of rows)."""
        expert, first, count = (let(load(self.blocks, number * 3 + field)) for field in range(3))
        return expert, first, count

    def slot(self, number: Value) -> tuple[Value, tuple[Value, Value]]:
        """A slot's row, and the (first row, size) of that row's block."""
        return let(load(self.places, number)), self.block(load(self.blocks_of, number))[1:]


def _sort_by_expert(experts: int, choices: Buffer, slots: Value) -> _SortedSlots:
    places, blocks_of, blocks = heap(slots, "int64"), heap(slots, "int64"), heap(slots * 3, "int64")
    counts, first_blocks = stack(experts, "int64"), stack(experts, "int64")
    with loop(experts) as expert:
        store(counts, expert, index(0))
    with loop(slots) as slot:  # For now, a slot's place is its rank within its expert.
        expert = let(load(choices, slot))
        store(places, slot, load(counts, expert))
        store(counts, expert, load(counts, expert) + 1)
    block, row = CpuRegister(index(0)), CpuRegister(index(0))
    with loop(experts) as expert:
        count = let(load(counts, expert))
        store(first_blocks, expert, block.get())
        with loop((count + ROW_BLOCK - 1) // ROW_BLOCK) as part:
            size = let(minimum(ROW_BLOCK, count - part * ROW_BLOCK))
            for field, value in enumerate((expert, row.get(), size)):
                store(blocks, block.get() * 3 + field, value)
            block.set(block.get() + 1)
            row.set(row.get() + size)
    with loop(slots) as slot:
        rank = let(load(places, slot))
        own = let(load(first_blocks, load(choices, slot)) + rank // ROW_BLOCK)
        store(blocks_of, slot, own)
        store(places, slot, load(blocks, own * 3 + 1) + rank % ROW_BLOCK)
    return _SortedSlots(places, blocks_of, blocks, let(block.get()))
