"""A low-rank term that each row chooses, as LoRA needs. `forms.LowRank` has the shapes.

One kernel takes a row down to the rank. The matrix kernel takes it up again, before its activation.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form, LowRank, Product
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    Reducer,
    Register,
    both,
    launch,
    loop,
    narrow,
    real,
    spread,
    store,
)


@kernel
def reduce_rank(sizes: LowRank, width: int) -> None:
    rows, rank = size_variable("rows"), sizes.rank
    x, adapters, down, out = arguments(
        Form.PLAIN.spec("x", rows, width),
        ("adapters", (rows,), "int32"),
        ("down", (sizes.adapters, rank, width), "float32"),
        Form.PLAIN.spec("reduced", rows, rank),
    )
    with launch(THREADS, narrow(rows), rank) as (thread, row, step):
        reduce, own = Reducer(thread, THREADS), Register(real(0))
        with _if_chosen(sizes, adapters, row) as adapter, spread(width, thread, THREADS) as at:
            own.add(x[row * width + at] * down[(adapter * rank + step) * width + at])
        total = reduce(own.get(), operator.add)
        with when(thread == 0):
            store(out, row * rank + step, total)


def add_low_rank(
    product: Product, operands: Sequence[Buffer], row: Value, output: Value, sums: Sequence[Value]
) -> list[Value]:
    """A row's sums for one output, plus the term. The operands are `Product.low_rank_specs`."""
    (adapters, reduced, up), sizes = operands, product.low_rank
    assert sizes is not None
    totals = [Register(each) for each in sums]
    with _if_chosen(sizes, adapters, row) as adapter, loop(sizes.rank) as step:
        for side, total in enumerate(totals):
            line = (adapter * sizes.rank + step) * len(sums) + side
            total.add(reduced[row * sizes.rank + step] * up[line * product.matrix.outputs + output])
    return [let(total.get()) for total in totals]


@contextlib.contextmanager
def _if_chosen(sizes: LowRank, adapters: Buffer, row: Value) -> Iterator[Value]:
    adapter = let(adapters[row])
    with when(both(adapter >= 0, adapter < sizes.adapters)):
        yield adapter
