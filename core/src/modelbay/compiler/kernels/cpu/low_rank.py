"""LoRA with an adapter for each row. `manifest.low_rank` describes the factors' layout.

`reduce_rank` computes the down-projection. The matmul adds the up-projection before its activation.
"""

import contextlib
from collections.abc import Iterator, Sequence

from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    bits,
    kernel,
    let,
    minimum,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    fma,
    fold_lanes,
    index,
    load,
    loop,
    parallel,
    prefetch,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.forms import Form, Product, reduction_specs
from modelbay.manifest.low_rank import LINE, RANK_TILE, LowRank, PlacedBand
from modelbay.quantization.formats import whole_groups
from modelbay.target import Isa

_HALF, _CACHE_LINE_WORDS = LINE // 2, 16
_ROWS = 16
"""Rows per task. They read the same few factors, which then stay in the core's cache."""


@kernel
def reduce_rank(isa: Isa, sizes: LowRank, width: int, form: Form) -> None:
    """`down[a] @ x`. It reads `x` in the base matrix's form, so no other kernel has to change."""
    rows, groups, tiles = size_variable("rows"), whole_groups(width), sizes.rank // RANK_TILE
    x, adapters, down, out = arguments(*reduction_specs(sizes, rows, width, form))
    at_once = RANK_TILE if isa.accumulators * isa.lanes >= RANK_TILE * _HALF else RANK_TILE // 2

    def reduce(row: Value, tile: Value, adapter: Value, ranks: range) -> None:
        sums = [CpuRegister(splat(0.0, _HALF)) for _ in ranks]
        with loop(groups) as group:
            low, high = _halves(CpuRows(x, rows, width, form).get(row, group))
            first = let(((adapter * tiles + tile) * groups + group) * RANK_TILE)
            for rank, total in zip(ranks, sums, strict=True):
                prefetch(down, (first + rank) * sizes.line_words + isa.prefetch_bytes // 8)
                left, right = _line(sizes, down, first + rank)
                total.set(fma(high, right, fma(low, left, total.get())))
        for rank, total in zip(ranks, sums, strict=True):
            store(out, row * sizes.rank + tile * RANK_TILE + rank, fold_lanes(total.get()))

    with parallel((rows + _ROWS - 1) // _ROWS * tiles) as task:
        start, tile = let(task // tiles * _ROWS), let(task % tiles)
        with (
            loop(minimum(_ROWS, rows - start), start) as row,
            _if_chosen(sizes, adapters, row) as adapter,
        ):
            for first in range(0, RANK_TILE, at_once):
                reduce(row, tile, adapter, range(first, first + at_once))


def prefetch_low_rank(
    product: Product, operands: Sequence[Buffer], block: tuple[Value, Value], column: Value
) -> None:
    """Prefetch `up` for the adapters of a block of rows. The base matmul then hides the latency."""
    (adapters, _, up), (first, count), sizes = operands, block, product.low_rank
    assert sizes is not None
    seen = CpuRegister(tirx.const(0, "uint64"))
    with loop(count, first) as row, _if_chosen(sizes, adapters, row) as adapter:
        bit = let(tirx.const(1, "uint64") << (adapter % 64).astype("uint64"))
        with when((seen.get() & bit) == 0):
            seen.set(seen.get() | bit)
            for each in sizes.place(product.matrix.outputs):
                words = each.band.ranks * sizes.line_words
                with (
                    _if_in(each, sizes, adapter, column) as line,
                    loop(words // _CACHE_LINE_WORDS) as step,
                ):
                    prefetch(up, line * sizes.line_words + step * _CACHE_LINE_WORDS)


def add_low_rank(
    product: Product, operands: Sequence[Buffer], row: Value, column: Value, sums: Sequence[Value]
) -> list[Value]:
    """Add the LoRA term to a row's sums for 32 outputs. `operands` are `Product.low_rank_specs`."""
    (adapters, reduced, up), sizes = operands, product.low_rank
    assert sizes is not None
    totals = [CpuRegister(each) for each in sums]
    with _if_chosen(sizes, adapters, row) as adapter:
        for each in sizes.place(product.matrix.outputs):
            with _if_in(each, sizes, adapter, column) as line:
                # Even and odd ranks are summed apart, to shorten the dependency chain.
                parts = [[CpuRegister(splat(0.0, _HALF)) for _ in range(2)] for _ in range(2)]
                with loop(each.band.ranks // RANK_TILE) as tile:
                    for step in range(RANK_TILE):
                        rank = tile * RANK_TILE + step
                        value = load(reduced, row * sizes.rank + each.band.first_rank + rank)
                        halves = _line(sizes, up, line + rank)
                        for part, half in zip(parts[step % 2], halves, strict=True):
                            part.set(fma(splat(value, _HALF), half, part.get()))
                term = [let(even.get() + odd.get()) for even, odd in zip(*parts, strict=True)]
                total = totals[each.side]
                total.set(total.get() + tirx.Shuffle(term, list(range(LINE))))
    return [let(total.get()) for total in totals]


def _halves(values: Value) -> list[Value]:
    return [let(tirx.Shuffle([values], list(range(at, at + _HALF)))) for at in (0, _HALF)]


def _line(sizes: LowRank, factors: Buffer, number: Value) -> list[Value]:
    """Load a line of 32 factors as two float32 vectors."""
    words = let(load(factors, number * sizes.line_words, _HALF))
    if sizes.dtype == "float32":
        halves = [words, load(factors, number * LINE + _HALF, _HALF)]
    else:
        halves = [words << splat(16, _HALF, "uint32"), words & splat(0xFFFF0000, _HALF, "uint32")]
    return [let(bits(f"float32x{_HALF}", half)) for half in halves]


@contextlib.contextmanager
def _if_in(placed: PlacedBand, sizes: LowRank, adapter: Value, column: Value) -> Iterator[Value]:
    """Guard on the band covering this panel, and yield the adapter's first line of `up` for it."""
    panels = placed.panels
    with when(tirx.all(column >= panels.start, column < panels.stop)):
        own = (column - panels.start) * sizes.adapters + adapter
        yield let(placed.first_line + own * placed.band.ranks)


@contextlib.contextmanager
def _if_chosen(sizes: LowRank, adapters: Buffer, row: Value) -> Iterator[Value]:
    """Guard on the row having an adapter, and yield its number."""
    adapter = let(index(load(adapters, row)))
    with when(tirx.all(adapter >= 0, adapter < sizes.adapters)):
        yield adapter
