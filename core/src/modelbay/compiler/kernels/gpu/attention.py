"""Attention: append to the cache, then attend.

In prefill a block takes several tokens of one sequence through all their pages. In decoding there
are too few tokens to fill a GPU, so blocks share each token's pages, and their results are merged.
"""

import math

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
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu.functions import exp
from modelbay.compiler.kernels.gpu.ir import (
    Register,
    ceil_div,
    either,
    for_each,
    integer,
    launch,
    loop,
    narrow,
    real,
    scratch,
    store,
)
from modelbay.compiler.kernels.gpu.pages import PAGE_DTYPE, Cache, page_shape
from modelbay.compiler.kernels.gpu.rowwise import Fused
from modelbay.compiler.kernels.gpu.softmax import HIDDEN, Scoring, Softmax, Tiling
from modelbay.compiler.kernels.program import Program
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import ChunkField, RowField
from modelbay.target import PAGE, Gpu

FEW_ROWS = 8
"""For each sequence, on average. Up to this many, a step counts as decoding."""
_BUSY_BLOCKS, _MOST_SPLITS = 2048, 64


@kernel
def attention(gpu: Gpu, attend: Attend, program: Program, dtype: str) -> None:
    size, pages, sequences, width = map(size_variable, ("rows", "pages", "sequences", "width"))
    paged = attend.cache is not None
    *sources, places, _, table, stored, block, out = arguments(
        *program.specs(size),
        ("places", (size, len(RowField)), "int32") if attend.batched else None,
        ("chunks", (sequences, len(ChunkField)), "int32") if attend.batched and not paged else None,
        ("table", (sequences, width), "int32") if paged else None,
        ("stored", (pages, *page_shape(attend, dtype)), PAGE_DTYPE) if paged else None,
        ("block", (1,), "int32") if paged and attend.has_keys else None,
        Form.PLAIN.spec("out", size, program.output.size),
    )
    rows = narrow(size)
    if paged:
        width = narrow(width)
    else:  # In float32, since it is not kept.
        dtype, width = "float32", let(ceil_div(integer(attend.span or rows), PAGE))
        count = narrow(sequences) if attend.batched else ceil_div(rows, attend.span or rows)
        stored = scratch((rows // PAGE + count) * math.prod(page_shape(attend, dtype)), PAGE_DTYPE)
    cache = Cache(gpu, attend, stored, dtype, rows, places, table, width)
    fused, named = Fused(gpu, program, sources, rows), attend.named(program.inputs)
    slopes, bias, sinks = (None if x is None else fused.stage([x], False)[0](0) for x in named[3:])
    scoring = Scoring(slopes, bias, sinks, attend.bias_reach or 0)
    queries = scratch(rows * attend.heads * cache.size)
    cache.append(fused, [x for x in named[:3] if x is not None], queries, block)
    with fused.result(attend.heads * attend.value_dim, out) as result:
        if paged:
            branch(
                rows <= narrow(sequences) * FEW_ROWS,
                lambda: _decode(cache, scoring, queries, result, rows),
                lambda: _prefill(cache, scoring, queries, result, rows),
            )
        else:
            _prefill(cache, scoring, queries, result, rows)


def _walk(
    cache: Cache,
    softmax: Softmax,
    queries: Buffer,
    tile: tuple[Value, Value, Value],
    share: tuple[Value, Value] = (0, 1),
) -> None:
    """Take (first row, tokens, first head) through the n-th of every so many pages."""
    (row, tokens, head), (split, splits) = tile, share
    softmax.begin(queries, row, tokens, head)
    last, kv_head = let(row + tokens - 1), head // (cache.attend.heads // cache.attend.kv_heads)
    low = let(cache.visible(row)[0] // PAGE + split)
    with loop(let(ceil_div(ceil_div(cache.visible(last)[1], PAGE) - low, splits))) as step:
        page = let(low + step * splits)
        softmax.add_page(cache.keys_at(row, kv_head, page), let(page * PAGE), row, last)


def _prefill(cache: Cache, scoring: Scoring, queries: Buffer, out: Buffer, rows: Value) -> None:
    """Every row has a block, but only those at which a tile begins have work."""
    attend, tiling = cache.attend, Tiling.plan(cache, prefill=True)
    with launch(tiling.threads, attend.heads // tiling.heads, rows) as (thread, part, row):
        softmax, head = Softmax(cache, scoring, tiling, thread), let(part * tiling.heads)
        sequence, offset = let(cache.sequence(row)), let(cache.position(row) % tiling.tokens)
        with when(either(offset == 0, row == 0, cache.sequence(maximum(row - 1, 0)) != sequence)):
            count = Register(integer(0))
            with (
                loop(minimum(tiling.tokens - offset, rows - row)) as later,
                when(cache.sequence(row + later) == sequence),
            ):
                count.add(1)
            tokens = let(count.get())
            _walk(cache, softmax, queries, (row, tokens, head))
            with softmax.results() as (query, dim, total), when(query < tokens * tiling.heads):
                own = let(head + query % tiling.heads)
                at = ((row + query // tiling.heads) * attend.heads + own) * attend.value_dim + dim
                store(
                    out, at, total / scoring.total(softmax.totals[query], softmax.peaks[query], own)
                )


def _decode(cache: Cache, scoring: Scoring, queries: Buffer, out: Buffer, rows: Value) -> None:
    attend, tiling, size = cache.attend, Tiling.plan(cache, prefill=False), cache.attend.value_dim
    parts = attend.heads // tiling.heads
    most = min(_MOST_SPLITS, ceil_div(attend.window, PAGE) + 1 if attend.window else _MOST_SPLITS)
    splits = let(minimum(minimum(cache.table_width, most), ceil_div(_BUSY_BLOCKS, rows * parts)))
    # For each row, head and split: the sums, then the peak and the total.
    stride = size + 2
    states = scratch(rows * attend.heads * splits * stride)
    with launch(tiling.threads, rows, parts, splits) as (thread, row, part, split):
        softmax, head = Softmax(cache, scoring, tiling, thread), let(part * tiling.heads)
        _walk(cache, softmax, queries, (row, 1, head), (split, splits))
        with softmax.results() as (query, dim, total), when(query < tiling.heads):
            at = let(((row * attend.heads + head + query) * splits + split) * stride)
            store(states, at + dim, total)
            with when(dim == 0):
                store(states, at + size, softmax.peaks[query])
                store(states, at + size + 1, softmax.totals[query])

    with for_each(rows * attend.heads, size) as (query, dim):
        peak, total, value = Register(real(HIDDEN)), Register(real(0)), Register(real(0))
        with loop(splits) as split:
            peak.set(maximum(peak.get(), states[(query * splits + split) * stride + size]))
        with loop(splits) as split:
            at = let((query * splits + split) * stride)
            weight = let(exp(let(states[at + size] - peak.get())))
            total.add(states[at + size + 1] * weight)
            value.add(states[at + dim] * weight)
        store(
            out,
            query * size + dim,
            value.get() / scoring.total(total.get(), peak.get(), query % attend.heads),
        )
