"""Attention on a CPU: append to the KV cache, attend segment by segment, and merge the results."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    branch,
    kernel,
    let,
    maximum,
    minimum,
    select,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.float_cache import FloatSegment
from modelbay.compiler.kernels.cpu.formulas import View, read
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.integer_cache import IntegerSegment
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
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
from modelbay.compiler.kernels.cpu.latent_cache import LatentSegment
from modelbay.compiler.kernels.cpu.pages import CpuPageTable, padded_size
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.cpu.rowwise import CpuFusedProgram
from modelbay.compiler.kernels.cpu.segment import (
    SEGMENT,
    STATE_EXTRA,
    CpuScoreParams,
    Queries,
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

TILE_TOKENS = 24
"""The most rows in a tile: tokens of one sequence that read a segment while the CPU caches it."""
FEW_ROWS = 8
"""Up to this many rows, each segment is a task of its own, so that every thread has work."""
QUERY_BLOCK = 6
"""In prefill, the queries that share each load of a key."""


def segment_class(attend: Attend, dtype: str) -> tuple[type[Segment], str]:
    """The `Segment` subclass for this attention, and the dtype that its cache really has.

    A latent cache is never int8: integer keys are rotated, so they could not serve as values too.
    """
    if attend.values_in_keys:
        return LatentSegment, "float16" if dtype == "int8" else dtype
    return IntegerSegment if dtype == "int8" else FloatSegment, dtype


def page(attend: Attend, dtype: str) -> tuple[tuple[int, int], str]:
    """The shape of one page of the KV cache, and the dtype of the tensor that stores it."""
    kind, dtype = segment_class(attend, dtype)
    return (attend.kv_heads, kind.page_size(attend)), "int32" if dtype == "int8" else dtype


@kernel
def attention(isa: Isa, attend: Attend, program: Program, dtype: str, form: Form) -> None:
    rows, pages, sequences, width = map(size_variable, ("rows", "pages", "sequences", "width"))
    paged = attend.cache is not None
    kind, dtype = segment_class(attend, dtype if paged or dtype == "int8" else "float32")
    shape, word = page(attend, dtype)
    *sources, places, _, table, stored, block, skipped, out = arguments(
        *program.specs(rows),
        ("places", (rows, len(RowField)), "int32") if attend.batched else None,
        ("chunks", (sequences, len(ChunkField)), "int32") if attend.batched and not paged else None,
        ("table", (sequences, width), "int32") if paged else None,
        ("stored", (pages, *shape), word) if paged else None,
        ("block", (1,), "int32") if paged and attend.has_keys else None,
        ("skipped", (rows,), "int32") if paged and attend.has_keys else None,
        form.spec("out", rows, program.output.size),
    )
    if paged:
        cache = CpuPageTable(attend, stored, dtype, shape[1], rows, places, table, width)
    else:
        cache = CpuPageTable.for_one_step(attend, dtype, shape[1], rows, places, sequences)
    fused, (*operands, slopes, bias, sinks) = (
        CpuFusedProgram(program, sources),
        attend.named(program.inputs),
    )
    scoring = CpuScoreParams(
        *(
            None if x is None else fused.stage([x], [False], rows)[0](0)
            for x in (slopes, bias, sinks)
        )
    )

    queries = heap(rows * attend.heads * kind.query_size(attend))
    for_each_row(rows, lambda row: _prepare(kind, cache, fused, operands, queries, block, row))

    segments = (cache.table_width * PAGE + SEGMENT - 1) // SEGMENT
    splits = let(select(rows <= FEW_ROWS, segments, index(1)))
    stride = padded_size(attend.value_dim) + STATE_EXTRA
    states = heap(rows * splits * attend.heads * stride)
    starts, tiles = _cut_into_tiles(cache, rows)
    with parallel(attend.kv_heads * tiles * splits) as task:
        tile = let(task // splits % tiles)
        first, end = (let(load(starts, tile + offset)) for offset in (0, 1))
        kv_head, split = let(task // (splits * tiles)), let(task % splits)
        segment = functools.partial(kind, isa, cache, scoring)
        share, wanted = (split, splits), _is_wanted(skipped, block, first, end)
        _attend_tile(segment, cache, queries, states, (first, end, wanted), kv_head, share)

    out = CpuRows(out, rows, program.output.size, form)
    for_each_row(
        rows, lambda row: fused.write(out, row, _merge_splits(attend, scoring, states, splits, row))
    )


def _prepare(
    kind: type[Segment],
    cache: CpuPageTable,
    fused: CpuFusedProgram,
    operands: Sequence[Formula | None],
    queries: Buffer,
    block: Buffer,
    row: Value,
) -> None:
    """Run the prologue for a row: save its scaled queries, and append its keys and values."""
    q, *others = (x for x in operands if x is not None)
    evaluator = fused.evaluator([q := q * cache.attend.scale, *others], row)
    size = cache.attend.heads * kind.query_size(cache.attend)
    kind.keep_queries(cache.attend, evaluator.view(q), queries, let(row * size))
    if others:
        keys, values = map(evaluator.view, others)
        kind.append(cache, keys, values, block, row)


def _cut_into_tiles(cache: CpuPageTable, rows: Value) -> tuple[Buffer, Value]:
    """Split the rows into tiles that each lie within one sequence.

    Returns a buffer of each tile's first row followed by `rows`, and the number of tiles.
    """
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


def _is_wanted(skipped: Buffer, block: Buffer, first: Value, end: Value) -> Value:
    """1 if any of these rows needs its attention computed; 0 if this block skips them all."""
    if skipped is None:
        return 1
    wanted = CpuRegister(index(0))
    with loop(end - first, start=first) as row, when(load(skipped, row) != load(block, 0)):
        wanted.set(index(1))
    return let(wanted.get())


def _attend_tile(
    segment: Callable[[Queries, Value], Segment],
    cache: CpuPageTable,
    queries: Buffer,
    states: Buffer,
    tile: tuple[Value, Value, Value],
    kv_head: Value,
    share: tuple[Value, Value],
) -> None:
    """Accumulate the softmax states of a tile's queries for one KV head.

    `tile` is (first row, end row, `_is_wanted`). `share` is (split, splits): with several splits,
    this task takes only the segment whose number is `split`.
    """
    attend, (first, end, wanted), (split, splits) = cache.attend, tile, share
    group, size = attend.heads // attend.kv_heads, padded_size(attend.value_dim)

    def state_at(row: Value, head: Value) -> Value:
        return ((row * splits + split) * attend.heads + head) * (size + STATE_EXTRA)

    with loop(end - first, start=first) as row, loop(group, start=kv_head * group) as head:
        clear_state(states, state_at(row, head), size)

    low, high = cache.visible(first)[0] // SEGMENT, (cache.visible(end - 1)[1] - 1) // SEGMENT + 1
    low = let(select(splits > 1, maximum(low, split), low))
    high = let(select(splits > 1, minimum(high, split + 1), high))
    count = let((end - first) * group * wanted)

    def walk(each: int, decoding: bool) -> None:
        with loop(high - low, start=low) as number, loop((count + each - 1) // each) as part:
            valid = let(minimum(count - part * each, each))
            following = _next_segment(cache, first, kv_head, number) if decoding else None
            own = Queries(
                queries, kv_head, let(first * group + part * each), each, valid, following
            )
            segment(own, let(number * SEGMENT)).merge_into(states, state_at)

    of_one_token = max(n for n in range(1, QUERY_BLOCK + 2) if group % n == 0)
    branch(end - first == 1, lambda: walk(of_one_token, True), lambda: walk(QUERY_BLOCK, False))


def _next_segment(
    cache: CpuPageTable, row: Value, head: Value, segment: Value
) -> tuple[Value, Value, Value]:
    """The value of `Queries.following`. Tasks go through segments, then rows, then heads."""
    goes_on, is_last = (segment + 1) * SEGMENT < cache.visible(row)[1], row + 1 == cache.rows
    row = let(select(goes_on, row, select(is_last, index(0), row + 1)))
    head = let(select(tirx.all(is_last, ~goes_on), (head + 1) % cache.attend.kv_heads, head))
    segment = select(goes_on, segment + 1, cache.visible(row)[0] // SEGMENT)
    return row, head, let(segment * (SEGMENT // PAGE))


def _merge_splits(
    attend: Attend, scoring: CpuScoreParams, states: Buffer, splits: Value, row: Value
) -> View:
    """Merge the softmax states of a row's splits, and normalize them into its result."""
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
