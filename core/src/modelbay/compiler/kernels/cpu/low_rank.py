"""A low-rank term that each row chooses, as LoRA needs. `forms.LowRank` has the shapes.

One kernel takes a row down to the rank. The matrix kernel takes it up again, before its activation.
"""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.ir import (
    Register,
    fma,
    fold_lanes,
    index,
    load,
    loop,
    parallel,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form, LowRank, Product
from modelbay.quantization.formats import GROUP, whole_groups


@kernel
def reduce_rank(sizes: LowRank, width: int) -> None:
    rows, rank = size_variable("rows"), sizes.rank
    x, adapters, down, out = arguments(
        Form.PLAIN.spec("x", rows, width),
        ("adapters", (rows,), "int32"),
        ("down", (sizes.adapters, rank, width), "float32"),
        Form.PLAIN.spec("reduced", rows, rank),
    )
    with parallel(rows * rank) as task:
        row, sums = let(task // rank), Register(splat(0.0, GROUP))
        with _if_chosen(sizes, adapters, row) as adapter, loop(whole_groups(width)) as group:
            weights = Rows(down, sizes.adapters * rank, width).get(
                adapter * rank + task % rank, group
            )
            sums.set(fma(Rows(x, rows, width).get(row, group), weights, sums.get()))
        store(out, task, fold_lanes(sums.get()))


def add_low_rank(
    product: Product, operands: Sequence[Buffer], row: Value, column: Value, sums: Sequence[Value]
) -> list[Value]:
    """A row's sums for 32 outputs, plus the term. The operands are `Product.low_rank_specs`."""
    (adapters, reduced, up), sizes = operands, product.low_rank
    assert sizes is not None
    ups = Rows(up, sizes.adapters * sizes.rank * len(sums), product.matrix.outputs)
    totals = [Register(each) for each in sums]
    with _if_chosen(sizes, adapters, row) as adapter, loop(sizes.rank) as step:
        value = splat(load(reduced, row * sizes.rank + step), GROUP)
        for side, total in enumerate(totals):
            weights = ups.get((adapter * sizes.rank + step) * len(sums) + side, column)
            total.set(fma(value, weights, total.get()))
    return [let(total.get()) for total in totals]


@contextlib.contextmanager
def _if_chosen(sizes: LowRank, adapters: Buffer, row: Value) -> Iterator[Value]:
    adapter = let(index(load(adapters, row)))
    with when(tirx.all(adapter >= 0, adapter < sizes.adapters)):
        yield adapter
