"""A mixture of experts: choose, multiply, add up. An expert that nobody chose is never read.

A slot is one token's use of one expert. A few slots are each a product of their own. Many are
first listed by expert, so that tiles of them share the weights.
"""

from collections.abc import Callable

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    branch,
    kernel,
    let,
    minimum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.gpu.functions import exp, order_of
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    Register,
    barrier,
    both,
    ceil_div,
    either,
    for_each,
    integer,
    launch,
    loop,
    narrow,
    real,
    scratch,
    shared,
    spread,
    store,
)
from modelbay.compiler.kernels.gpu.matvec import matvec
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS, Batch, Operands
from modelbay.compiler.kernels.gpu.tiles import tiles
from modelbay.layers.operations import Mix, Project
from modelbay.quantization.panels import Packing
from modelbay.target import Gpu

FEW_SLOTS = 4
"""For each expert, on average. Beyond this many, tiles are used."""


@kernel
def experts(gpu: Gpu, mix: Mix, up: Packing, down: Packing) -> None:
    size, count, width = size_variable("rows"), mix.count, up.inputs
    x, logits, up_matrix, down_matrix, out = arguments(
        Form.PLAIN.spec("x", size, width),
        Form.PLAIN.spec("logits", size, count),
        ("up", up.shape, "uint32"),
        ("down", down.shape, "uint32"),
        Form.PLAIN.spec("out", size, width),
    )
    rows = narrow(size)
    slots = let(rows * mix.chosen)
    choices, shares = scratch(slots, "int32"), scratch(slots)
    hidden, results = scratch(slots * mix.inner), scratch(slots * width)
    gate, plain = Project(mix.activation, gated=True), Project(None, gated=False)
    # Each product, with the number of slots that share a row of its input.
    steps = (
        (Operands(Product(operation=gate, matrix=up), x, up_matrix, hidden), mix.chosen),
        (Operands(Product(operation=plain, matrix=down), hidden, down_matrix, results), 1),
    )

    def one_by_one() -> None:
        for operands, sharing in steps:
            matvec(gpu, operands, 1, slots, _single_slot(choices, sharing))

    def by_expert() -> None:
        members, counts = _list_by_expert(mix, choices, rows)
        batches = let(ceil_div(rows, TILE_ROWS) * count)
        for operands, sharing in steps:
            tiles(gpu, operands, batches, _listed_slots(mix, members, counts, rows, sharing))

    _choose(mix, logits, choices, shares, rows)
    branch(slots <= FEW_SLOTS * count, one_by_one, by_expert)
    with for_each(rows, width) as (row, column):
        total = Register(real(0))
        with loop(mix.chosen) as rank:
            slot = let(row * mix.chosen + rank)
            total.add(results[slot * width + column] * shares[slot])
        store(out, row * width + column, total.get())


def _single_slot(choices: Buffer, sharing: int) -> Callable[[Value], Batch]:
    return lambda slot: Batch(integer(1), lambda _: slot // sharing, lambda _: slot, choices[slot])


def _listed_slots(
    mix: Mix, members: Buffer, counts: Buffer, rows: Value, sharing: int
) -> Callable[[Value], Batch]:
    def find(number: Value) -> Batch:
        expert, first = let(number % mix.count), let(number // mix.count * TILE_ROWS)

        def slot(row: Value) -> Value:
            return members[expert * rows + first + row]

        count = let(minimum(counts[expert] - first, TILE_ROWS))
        return Batch(count, lambda row: slot(row) // sharing, slot, expert)

    return find


def _choose(mix: Mix, logits: Buffer, choices: Buffer, shares: Buffer, rows: Value) -> None:
    """Each row's experts, the best first, and the share of each. A thread ranks one expert."""
    with launch(THREADS, rows) as (thread, row):
        orders, best = shared(mix.count, "int32"), shared(mix.chosen)
        with spread(mix.count, thread, THREADS) as expert:
            store(orders, expert, order_of(logits[row * mix.count + expert]))
        barrier()
        with spread(mix.count, thread, THREADS) as expert:
            own, rank = let(orders[expert]), Register(integer(0))
            with loop(mix.count) as other:
                ahead = either(orders[other] > own, both(orders[other] == own, other < expert))
                rank.add(select(ahead, integer(1), integer(0)))
            with when(rank.get() < mix.chosen):
                store(choices, row * mix.chosen + rank.get(), expert)
                store(best, rank.get(), logits[row * mix.count + expert])
        barrier()
        with spread(mix.chosen, thread, THREADS) as place:
            total = Register(real(0))
            with loop(mix.chosen if mix.renormalize else mix.count) as other:
                logit = best[other] if mix.renormalize else logits[row * mix.count + other]
                total.add(exp(let(logit - best[0])))
            store(shares, row * mix.chosen + place, exp(let(best[place] - best[0])) / total.get())


def _list_by_expert(mix: Mix, choices: Buffer, rows: Value) -> tuple[Buffer, Buffer]:
    """[expert][up to `rows` slots], and how many each has. A thread reads a run of slots."""
    members, counts = scratch(rows * mix.count, "int32"), scratch(mix.count, "int32")
    with launch(THREADS, mix.count) as (thread, expert):
        found, slots = shared(THREADS, "int32"), let(rows * mix.chosen)
        each, place = let(ceil_div(slots, THREADS)), Register(integer(0))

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
