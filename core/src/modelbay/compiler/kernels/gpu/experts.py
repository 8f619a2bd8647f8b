"""A mixture of experts: multiply, and sum the results. An expert that no token chose is not read.

A slot is one token's use of one expert. With few slots, each is a product of its own. With many,
they are first grouped by expert, so that a tile of slots shares each read of the weights.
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
    maximum,
    minimum,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Product, expert_specs
from modelbay.compiler.kernels.gpu.formulas import as_index
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    GpuRegister,
    barrier,
    ceil_div,
    for_each,
    integer,
    launch,
    loop,
    narrow,
    real,
    scratch,
    shared,
    store,
)
from modelbay.compiler.kernels.gpu.matmul import multiply_few, multiply_many
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS, Operands, RowTile, RowTiles
from modelbay.compiler.kernels.gpu.rows import GpuRows, form_for
from modelbay.target import Gpu

FEW_SLOTS = 4
"""With more slots per expert than this on average, they are grouped into tiles."""


@kernel
def experts(gpu: Gpu, chosen: int, up: Product, down: Product) -> None:
    size, width, count = size_variable("rows"), up.matrix.inputs, up.matrix.stack
    x, routing, up_matrix, down_matrix, up_bias, down_bias, residual, out = arguments(
        *expert_specs(size, chosen, up, down)
    )
    rows = narrow(size)
    slots = let(rows * chosen)
    choices, shares = scratch(slots, "int32"), scratch(slots)
    inputs = GpuRows(x, width).as_form(form_for(gpu, up.matrix), rows)
    hidden = GpuRows.scratch(slots, down.matrix.inputs, form_for(gpu, down.matrix))
    results = GpuRows.scratch(slots, width)
    # The up and the down projection, each with the number of slots that share a row of its input.
    steps = (
        (Operands(up, inputs, up_matrix, hidden, up_bias), chosen),
        (Operands(attrs.evolve(down, residual=False), hidden, down_matrix, results, down_bias), 1),
    )

    def one_by_one() -> None:
        for operands, sharing in steps:
            multiply_few(gpu, operands, 1, RowTiles(slots, _single_slot(choices, sharing), True))

    def by_expert() -> None:
        members, counts = _list_by_expert(count, chosen, choices, rows)
        batches = let(ceil_div(rows, TILE_ROWS) * count)
        for operands, sharing in steps:
            find = _listed_slots(count, members, counts, rows, sharing)
            multiply_many(gpu, operands, RowTiles(batches, find, routed=True))

    _read_routing(count, chosen, routing, choices, shares, rows)
    branch(slots <= FEW_SLOTS * count, one_by_one, by_expert)
    with for_each(rows, width) as (row, column):
        total = GpuRegister(real(0))
        with loop(chosen) as rank, when(choices[slot := row * chosen + rank] >= 0):
            total.add(results.at(slot, column) * shares[slot])
        if down.residual:
            total.add(residual[row * width + column])
        store(out, row * width + column, total.get())


def _single_slot(choices: Buffer, sharing: int) -> Callable[[Value], RowTile]:
    return lambda slot: RowTile(
        integer(1), lambda _: slot // sharing, lambda _: slot, maximum(choices[slot], 0)
    )


def _listed_slots(
    experts: int, members: Buffer, counts: Buffer, rows: Value, sharing: int
) -> Callable[[Value], RowTile]:
    def find(number: Value) -> RowTile:
        expert, first = let(number % experts), let(number // experts * TILE_ROWS)

        def slot(row: Value) -> Value:
            return members[expert * rows + first + row]

        count = let(minimum(counts[expert] - first, TILE_ROWS))
        return RowTile(count, lambda row: slot(row) // sharing, slot, expert)

    return find


def _read_routing(
    experts: int, chosen: int, routing: Buffer, choices: Buffer, shares: Buffer, rows: Value
) -> None:
    """Split `routing` into each slot's expert (`choices`) and weight (`shares`).

    If a row names an expert twice, the first slot gets both weights and the other gets the expert
    -1.
    """
    with for_each(rows, chosen) as (row, rank):
        first = let(row * 2 * chosen)
        own = as_index(routing[first + rank], experts)
        choice, share = GpuRegister(own), GpuRegister(real(0))
        with loop(chosen) as other, when(as_index(routing[first + other], experts) == own):
            share.add(routing[first + chosen + other])
            with when(other < rank):
                choice.set(integer(-1))
        store(choices, row * chosen + rank, choice.get())
        store(shares, row * chosen + rank, share.get())


def _list_by_expert(
    experts: int, chosen: int, choices: Buffer, rows: Value
) -> tuple[Buffer, Buffer]:
    """Group the slots by expert. Returns the lists, as [expert][up to `rows`], and their lengths.

    Each thread counts the matches in its range of slots, and writes them after a prefix sum.
    """
    members, counts = scratch(rows * experts, "int32"), scratch(experts, "int32")
    with launch(THREADS, experts) as (thread, expert):
        found, slots = shared(THREADS, "int32"), let(rows * chosen)
        each, place = let(ceil_div(slots, THREADS)), GpuRegister(integer(0))

        def look(keep: bool) -> None:
            with loop(minimum(each, slots - thread * each)) as step:
                slot = let(thread * each + step)
                with when(choices[slot] == expert):
                    if keep:
                        store(members, expert * rows + place.get(), slot)
                    place.add(1)

        look(keep=False)
        store(found, thread, place.get())
        barrier()
        place.set(integer(0))
        with loop(thread) as earlier:
            place.add(found[earlier])
        look(keep=True)
        with when(thread == THREADS - 1):
            store(counts, expert, place.get())
    return members, counts
