"""Attention on a GPU: append to the KV cache, then attend.

In prefill a block takes several tokens of one sequence through all their pages. In decode there are
too few tokens to fill a GPU, so several blocks share each token's pages, and their results are
merged. `flash.py` does both on tensor cores; the functions here do without.
"""

import functools
import math

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    branch,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu import flash
from modelbay.compiler.kernels.gpu.ir import (
    ceil_div,
    integer,
    launch,
    loop,
    narrow,
    scratch,
)
from modelbay.compiler.kernels.gpu.pages import PAGE_DTYPE, GpuPageTable, PageLayout
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.compiler.kernels.gpu.rowwise import GpuFusedProgram
from modelbay.compiler.kernels.gpu.softmax import GpuScoreParams, OnlineSoftmax, Tiling
from modelbay.compiler.kernels.gpu.splits import Splits
from modelbay.compiler.kernels.program import Program
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import ChunkField, RowField
from modelbay.target import PAGE, Gpu

FEW_ROWS = 8
"""A step counts as decode if it has at most this many rows per sequence, on average."""
_BUSY_BLOCKS = 2048


@kernel
def attention(gpu: Gpu, attend: Attend, program: Program, dtype: str, form: Form) -> None:
    size, pages, sequences, width = map(size_variable, ("rows", "pages", "sequences", "width"))
    paged = attend.cache is not None
    layout = PageLayout.of(gpu, attend, dtype if paged else "float32")
    *sources, places, _, table, stored, block, out = arguments(
        *program.specs(size),
        ("places", (size, len(RowField)), "int32") if attend.batched else None,
        ("chunks", (sequences, len(ChunkField)), "int32") if attend.batched and not paged else None,
        ("table", (sequences, width), "int32") if paged else None,
        ("stored", (pages, *layout.shape), PAGE_DTYPE) if paged else None,
        ("block", (1,), "int32") if paged and attend.has_keys else None,
        form.spec("out", size, program.output.size),
    )
    rows = narrow(size)
    if paged:
        width = narrow(width)
    else:
        width = let(ceil_div(integer(attend.span or rows), PAGE))
        count = narrow(sequences) if attend.batched else ceil_div(rows, attend.span or rows)
        stored = scratch((rows // PAGE + count) * math.prod(layout.shape), PAGE_DTYPE)
    cache = GpuPageTable(gpu, attend, stored, layout, rows, places, table, width)
    fused, named = GpuFusedProgram(gpu, program, sources, rows), attend.named(program.inputs)
    slopes, bias, sinks = (None if x is None else fused.stage([x], False)[0](0) for x in named[3:])
    scoring = GpuScoreParams(slopes, bias, sinks, attend.bias_reach or 0)
    queries = scratch(rows * attend.heads * cache.size)
    cache.append(fused, [x for x in named[:3] if x is not None], queries, block)
    with fused.result(attend.heads * attend.value_dim, out, form) as result:
        operands = cache, scoring, queries, result, rows
        on_tensor_cores = layout.for_tensor_cores
        prefill = functools.partial(flash.prefill if on_tensor_cores else _prefill, *operands)
        decode = functools.partial(flash.decode if on_tensor_cores else _decode, *operands)
        if paged:
            branch(rows <= narrow(sequences) * FEW_ROWS, decode, prefill)
        else:
            prefill()


def _walk(
    cache: GpuPageTable,
    softmax: OnlineSoftmax,
    queries: Buffer,
    tile: tuple[Value, Value, Value],
    share: tuple[Value, Value] = (0, 1),
) -> None:
    """Attend a tile of queries, (first row, tokens, first head), over its visible pages.

    With `share` = (split, splits), it takes every `splits`-th page from number `split` on.
    """
    (row, tokens, head), (split, splits) = tile, share
    softmax.begin(queries, row, tokens, head)
    last, kv_head = let(row + tokens - 1), head // (cache.attend.heads // cache.attend.kv_heads)
    low = let(cache.visible(row)[0] // PAGE + split)
    with loop(let(ceil_div(ceil_div(cache.visible(last)[1], PAGE) - low, splits))) as step:
        page = let(low + step * splits)
        softmax.add_page(cache.keys_at(row, kv_head, page), let(page * PAGE), row, last)


def _prefill(
    cache: GpuPageTable, scoring: GpuScoreParams, queries: Buffer, out: GpuRows, rows: Value
) -> None:
    """A block is launched for every row, but only those of a tile's first row do any work."""
    attend, tiling = cache.attend, Tiling.plan(cache, prefill=True)
    with launch(tiling.threads, attend.heads // tiling.heads, rows) as (thread, part, row):
        softmax, head = OnlineSoftmax(cache, scoring, tiling, thread), let(part * tiling.heads)
        with cache.if_tile_begins(row, tiling.tokens) as max_rows:
            tokens = cache.rows_of_sequence(row, max_rows)
            _walk(cache, softmax, queries, (row, tokens, head))
            with softmax.results() as (query, dim, total), when(query < tokens * tiling.heads):
                own = let(head + query % tiling.heads)
                whole = scoring.total(softmax.totals[query], softmax.peaks[query], own)
                out.store(row + query // tiling.heads, own * attend.value_dim + dim, total / whole)


def _decode(
    cache: GpuPageTable, scoring: GpuScoreParams, queries: Buffer, out: GpuRows, rows: Value
) -> None:
    attend, tiling = cache.attend, Tiling.plan(cache, prefill=False)
    parts = attend.heads // tiling.heads
    splits = Splits(cache, rows, 1, ceil_div(_BUSY_BLOCKS, rows * parts))
    with launch(tiling.threads, rows, parts, splits.count) as (thread, row, part, split):
        softmax, head = OnlineSoftmax(cache, scoring, tiling, thread), let(part * tiling.heads)
        _walk(cache, softmax, queries, (row, 1, head), (split, splits.count))
        with softmax.results() as (query, dim, total), when(query < tiling.heads):
            state = total, softmax.peaks[query], softmax.totals[query]
            splits.keep(row, head + query, split, dim, state)
    splits.merge(scoring, out)
