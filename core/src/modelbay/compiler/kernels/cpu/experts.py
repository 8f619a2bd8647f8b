"""A mixture of experts: choose, sort the rows by expert, multiply block by block, add up.

A slot is one token's use of one expert. The slots of an expert lie together and are cut into
blocks, so the ordinary matrix kernel runs on them, and an expert that nobody chose is never read.
"""

from collections.abc import Sequence

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    minimum,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import (
    Register,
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
from modelbay.compiler.kernels.cpu.matmul import activated, multiply_block
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form
from modelbay.layers.operations import Mix, Project
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.quantization.panels import Packing
from modelbay.target import ROW_BLOCK, Isa


@kernel
def experts(isa: Isa, mix: Mix, up: Packing, down: Packing) -> None:
    rows, width = size_variable("rows"), up.inputs
    x, logits, up_matrix, down_matrix, out = arguments(
        Form.PLAIN.spec("x", rows, width),
        Form.PLAIN.spec("logits", rows, mix.count),
        ("up", up.shape, "uint32"),
        ("down", down.shape, "uint32"),
        Form.PLAIN.spec("out", rows, width),
    )
    slots = let(rows * mix.chosen)
    choices, shares = heap(slots, "int64"), heap(slots)
    for_each_row(rows, lambda row: _choose(mix, logits, choices, shares, row))
    plan = _sort(mix, choices, slots)

    def scratch(form: Form, columns: int) -> Rows:
        _, (_, words), dtype = form.spec("scratch", slots, columns)
        return Rows(heap(slots * words, dtype), slots, columns, form)

    inputs = scratch(Form.read_by(up), width)
    hidden, results = scratch(Form.read_by(down), mix.inner), scratch(Form.PLAIN, width)

    def gather(slot: Value) -> None:
        block, place = plan.block(load(plan.blocks_of, slot))[1:], let(load(plan.places, slot))
        with loop(whole_groups(width)) as group:
            inputs.put(place, group, Rows(x, rows, width).get(slot // mix.chosen, group), block)

    def multiply(source: Rows, matrix: Buffer, packing: Packing, step: Project, into: Rows) -> None:
        columns = packing.columns
        with parallel(plan.block_count * columns) as task:
            (expert, first, count), column = plan.block(task // columns), let(task % columns)

            def put(row: Value, sums: Sequence[Value]) -> None:
                into.put(row, column, activated(step, sums), (first, count))

            operands = (source.buffer, matrix, None)
            multiply_block(isa, packing, operands, (expert, column), (first, count), put)

    def add_up(row: Value) -> None:
        with loop(whole_groups(width)) as group:
            total = Register(splat(0.0, GROUP))
            with loop(mix.chosen, start=row * mix.chosen) as slot:
                result = results.get(let(load(plan.places, slot)), group)
                total.set(fma(result, splat(load(shares, slot), GROUP), total.get()))
            Rows(out, rows, width).put(row, group, total.get())

    for_each_row(slots, gather)
    multiply(inputs, up_matrix, up, Project(mix.activation, gated=True), hidden)
    multiply(hidden, down_matrix, down, Project(None, gated=False), results)
    for_each_row(rows, add_up)


def _choose(mix: Mix, logits: Buffer, choices: Buffer, shares: Buffer, row: Value) -> None:
    """A row's experts, the best first, and the share of each."""
    left = stack(mix.count)
    store(left, 0, load(logits, row * mix.count, mix.count))
    first = row * mix.chosen
    with loop(mix.chosen, start=first) as slot:
        best = Register(index(0))
        with loop(mix.count) as expert, when(load(left, expert) > load(left, best.get())):
            best.set(expert)
        store(choices, slot, best.get())
        store(shares, slot, load(left, best.get()))
        store(left, best.get(), tirx.min_value("float32"))
    top, total = let(load(shares, first)), Register(splat(0.0, 1))
    among, count = (shares, mix.chosen) if mix.renormalize else (logits, mix.count)
    with loop(count, start=row * count) as at:
        total.set(total.get() + exp(load(among, at) - top))
    with loop(mix.chosen, start=first) as slot:
        store(shares, slot, exp(load(shares, slot) - top) / total.get())


@attrs.frozen(eq=False)
class _Plan:
    places: Buffer
    """Each slot's row once sorted by expert."""
    blocks_of: Buffer
    blocks: Buffer
    block_count: Value

    def block(self, number: Value) -> tuple[Value, Value, Value]:
        """Its expert, its first row and its number of rows."""
        expert, first, count = (let(load(self.blocks, number * 3 + field)) for field in range(3))
        return expert, first, count


def _sort(mix: Mix, choices: Buffer, slots: Value) -> _Plan:
    places, blocks_of, blocks = heap(slots, "int64"), heap(slots, "int64"), heap(slots * 3, "int64")
    counts, first_blocks = stack(mix.count, "int64"), stack(mix.count, "int64")
    with loop(mix.count) as expert:
        store(counts, expert, index(0))
    with loop(slots) as slot:  # For now, a slot's place is its rank within its expert.
        expert = let(load(choices, slot))
        store(places, slot, load(counts, expert))
        store(counts, expert, load(counts, expert) + 1)
    block, row = Register(index(0)), Register(index(0))
    with loop(mix.count) as expert:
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
    return _Plan(places, blocks_of, blocks, let(block.get()))
