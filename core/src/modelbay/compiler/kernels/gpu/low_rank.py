"""LoRA with an adapter for each row. `manifest.low_rank` describes the factors' layout.

`reduce_rank` computes the down-projection. The matmul adds the up-projection before its activation.
"""

import contextlib
import operator
from collections.abc import Iterator, Sequence

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    bits,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form, Product, reduction_specs
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    GpuRegister,
    Reducer,
    both,
    launch,
    loop,
    narrow,
    real,
    store,
    strided_loop,
    word,
)
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.manifest.low_rank import LINE, RANK_TILE, LowRank
from modelbay.quantization.formats import whole_groups


@kernel
def reduce_rank(sizes: LowRank, width: int, form: Form) -> None:
    rows, rank, groups = size_variable("rows"), sizes.rank, whole_groups(width)
    x, adapters, down, out = arguments(*reduction_specs(sizes, rows, width, form))
    with launch(THREADS, narrow(rows), rank) as (thread, row, step):
        reduce, own = Reducer(thread, THREADS), GpuRegister(real(0))
        with (
            _if_chosen(sizes, adapters, row) as adapter,
            strided_loop(width, thread, THREADS) as at,
        ):
            tile = (adapter * rank + step) // RANK_TILE
            line = (tile * groups + at // LINE) * RANK_TILE + step % RANK_TILE
            own.add(GpuRows(x, width, form).at(row, at) * _value(sizes, down, line, at % LINE))
        total = reduce(own.get(), operator.add)
        with when(thread == 0):
            store(out, row * rank + step, total)


def add_low_rank(
    product: Product, operands: Sequence[Buffer], row: Value, output: Value, sums: Sequence[Value]
) -> list[Value]:
    """Add the LoRA term to a row's sums for one output. `operands` are `Product.low_rank_specs`."""
    (adapters, reduced, up), sizes = operands, product.low_rank
    assert sizes is not None
    totals, panel = [GpuRegister(each) for each in sums], let(output // LINE)
    with _if_chosen(sizes, adapters, row) as adapter:
        for each in sizes.place(product.matrix.outputs):
            band, panels = each.band, each.panels
            with when(both(panel >= panels.start, panel < panels.stop)), loop(band.ranks) as step:
                own = (panel - panels.start) * sizes.adapters + adapter
                weight = _value(sizes, up, each.first_line + own * band.ranks + step, output % LINE)
                totals[each.side].add(reduced[row * sizes.rank + band.first_rank + step] * weight)
    return [let(total.get()) for total in totals]


def _value(sizes: LowRank, factors: Buffer, line: Value, lane: Value) -> Value:
    words = sizes.line_words
    stored = factors[line * words + lane % words]
    if sizes.dtype == "bfloat16":
        stored = stored >> word(lane // words * 16) << word(16)
    return bits("float32", let(stored))


@contextlib.contextmanager
def _if_chosen(sizes: LowRank, adapters: Buffer, row: Value) -> Iterator[Value]:
    """Guard on the row having an adapter, and yield its number."""
    adapter = let(adapters[row])
    with when(both(adapter >= 0, adapter < sizes.adapters)):
        yield adapter
