"""Attention in three steps: append to the cache, attend segment by segment, write the rows."""

from collections.abc import Sequence

from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    maximum,
    minimum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.formulas import View, read
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import (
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
from modelbay.compiler.kernels.cpu.pages import Cache, padded_size, page_shape
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.cpu.rowwise import Fused
from modelbay.compiler.kernels.cpu.segment import (
    SEGMENT,
    STATE_EXTRA,
    Scoring,
    Segment,
    clear_state,
    merge_state,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.program import Program
from modelbay.layers.formula import Formula
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import ChunkField, RowField
from modelbay.target import PAGE, Isa

TILE_TOKENS = 12
"""Rows of one sequence that a task takes through each segment while it is in the cache."""
FEW_ROWS = 8
"""Up to this many rows, each segment is a task of its own, so that every thread has work."""


@kernel
def attention(isa: Isa, attend: Attend, program: Program, dtype: str, form: Form) -> None:
    rows, pages, sequences, width = map(size_variable, ("rows", "pages", "sequences", "width"))
    paged = attend.cache is not None
    *sources, places, _, table, stored, block, out = arguments(
        *program.specs(rows),
        ("places", (rows, len(RowField)), "int32") if attend.batched else None,
        ("chunks", (sequences, len(ChunkField)), "int32") if attend.batched and not paged else None,
        ("table", (sequences, width), "int32") if paged else None,
        ("stored", (pages, *page_shape(attend)), dtype) if paged else None,
        ("block", (1,), "int32") if paged and attend.has_keys else None,
        form.spec("out", rows, program.output.size),
    )
    if paged:
        cache = Cache(attend, stored, dtype, rows, places, table, width)
    else:
        cache = Cache.for_one_step(attend, rows, places, sequences)
    fused, (*operands, slopes, bias, sinks) = Fused(program, sources), attend.named(program.inputs)
    scoring = Scoring(
        *(
            None if x is None else fused.stage([x], [False], rows)[0](0)
            for x in (slopes, bias, sinks)
        )
    )

    queries = heap(rows * attend.heads * attend.head_dim)
    for_each_row(rows, lambda row: _prepare(cache, fused, operands, queries, block, row))

    segments = (cache.table_width * PAGE + SEGMENT - 1) // SEGMENT
    splits = let(select(rows <= FEW_ROWS, segments, index(1)))
    stride = padded_size(attend.value_dim) + STATE_EXTRA
    states = heap(rows * splits * attend.heads * stride)
    starts, tiles = _cut_into_tiles(cache, rows)
    with parallel(attend.kv_heads * tiles * splits) as task:
        tile = let(task // splits % tiles)
        first, end = (let(load(starts, tile + offset)) for offset in (0, 1))
        kv_head, split = let(task // (splits * tiles)), let(task % splits)
        _attend_tile(isa, cache, scoring, queries, states, (first, end), kv_head, (split, splits))

    out = Rows(out, rows, program.output.size, form)
    for_each_row(
        rows, lambda row: fused.write(out, row, _merged(attend, scoring, states, splits, row))
    )


def _prepare(
    cache: Cache,
    fused: Fused,
    operands: Sequence[Formula | None],
    queries: Buffer,
    block: Buffer,
    row: Value,
) -> None:
    """Run the prologue for a row: keep its scaled queries, and store its keys and values."""
    q, *others = (x for x in operands if x is not None)
    evaluator = fused.evaluator([q := q * cache.attend.scale, *others], row)
    evaluator.store(q, View.dense(queries, row * q.size, q.shape))
    if others:
        keys, values = map(evaluator.view, others)
        cache.append(keys, values, block, row)


def _cut_into_tiles(cache: Cache, rows: Value) -> tuple[Buffer, Value]:
    """The first row of each run of rows from one sequence, then `rows`; and the number of runs."""
    starts, count = heap(rows + 1, "int64"), stack(1, "int64")
    store(starts, 0, index(0))
    store(count, 0, index(1))
    with loop(rows - 1, start=1) as row:
        first = let(load(starts, load(count, 0) - 1))
        with when(
            tirx.any(cache.sequence(row) != cache.sequence(first), row - first == TILE_TOKENS)
        ):
            store(starts, load(count, 0), row)
            store(count, 0, load(count, 0) + 1)
    store(starts, load(count, 0), rows)
    return starts, let(load(count, 0))


def _attend_tile(
    isa: Isa,
    cache: Cache,
    scoring: Scoring,
    queries: Buffer,
    states: Buffer,
    tile: tuple[Value, Value],
    kv_head: Value,
    share: tuple[Value, Value],
) -> None:
    attend, (first, end), (split, splits) = cache.attend, tile, share
    group, size = attend.heads // attend.kv_heads, padded_size(attend.value_dim)
    # Six queries share each loaded key: heads of one token first, then neighbouring tokens.
    heads = max(n for n in range(1, 8) if group % n == 0)
    tokens = max(1, 6 // heads)

    def state_at(row: Value, head: Value) -> Value:
        return ((row * splits + split) * attend.heads + head) * (size + STATE_EXTRA)

    with loop(end - first, start=first) as row, loop(group, start=kv_head * group) as head:
        clear_state(states, state_at(row, head), size)

    low, high = cache.visible(first)[0] // SEGMENT, (cache.visible(end - 1)[1] - 1) // SEGMENT + 1
    low = let(select(splits > 1, maximum(low, split), low))
    high = let(select(splits > 1, minimum(high, split + 1), high))
    with loop(high - low, start=low) as segment, loop(group // heads) as part:
        head = let(kv_head * group + part * heads)

        def attend_rows(row: Value, count: int) -> None:
            work = Segment(
                isa, cache, scoring, queries, row, count, head, heads, kv_head, segment * SEGMENT
            )
            work.merge_into(states, [state_at(row + token, head) for token in range(count)])

        whole = let((end - first) // tokens)
        with loop(whole) as step:
            attend_rows(let(first + step * tokens), tokens)
        if tokens > 1:
            with loop(end - first - whole * tokens, start=first + whole * tokens) as row:
                attend_rows(row, 1)


def _merged(attend: Attend, scoring: Scoring, states: Buffer, splits: Value, row: Value) -> View:
    """A row's result, from the softmax states of its splits."""
    size = padded_size(attend.value_dim)
    stride, values = size + STATE_EXTRA, View.temporary((attend.heads, attend.value_dim))
    with loop(attend.heads) as head:
        at = let((row * splits * attend.heads + head) * stride)
        with loop(splits - 1, start=1) as split:
            merge_state(states, at, states, at + split * attend.heads * stride, size)
        total = load(states, at + size + 1)
        if scoring.sinks is not None:
            total += exp(let(read(scoring.sinks, [head]) - load(states, at + size)))
        share = splat(let(1.0 / total), attend.value_dim)
        store(values.buffer, head * attend.value_dim, load(states, at, attend.value_dim) * share)
    return values
