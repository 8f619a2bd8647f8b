"""Attention in three steps: append to the cache, attend segment by segment, write the rows."""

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
from modelbay.compiler.kernels.cpu.segment import (
    SEGMENT,
    STATE_EXTRA,
    Segment,
    clear_state,
    merge_state,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.layers.operations import Attend
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.target import PAGE, Isa

TILE_TOKENS = 12
"""Rows of one sequence that a task takes through each segment while it is in the cache."""
FEW_ROWS = 8
"""Up to this many rows, each segment is a task of its own, so that every thread has work."""


@kernel
def attention(isa: Isa, attend: Attend, dtype: str, form: Form) -> None:
    rows, pages, sequences, width = map(size_variable, ("rows", "pages", "sequences", "width"))
    paged, out_width = attend.span is None, attend.heads * attend.head_dim
    qkv, places, table, stored, angles, out = arguments(
        Form.PLAIN.spec("qkv", rows, out_width + 2 * attend.kv_heads * attend.head_dim),
        ("places", (rows, 2), "int32") if paged else None,
        ("table", (sequences, width), "int32") if paged else None,
        ("stored", (pages, *page_shape(attend)), dtype) if paged else None,
        ("angles", (rows, attend.rotated), "float32") if attend.rotated else None,
        form.spec("out", rows, out_width),
    )
    if attend.span:
        width = index(-(-attend.span // PAGE))
        stored = heap(
            rows // attend.span * width * attend.kv_heads * 2 * page_shape(attend)[2], dtype
        )
    cache = Cache(attend, stored, dtype, places, table, width)

    queries = heap(rows * out_width)
    for_each_row(rows, lambda row: cache.append(qkv, angles, queries, row))

    splits = let(select(rows <= FEW_ROWS, (width * PAGE + SEGMENT - 1) // SEGMENT, index(1)))
    stride = padded_size(attend.head_dim) + STATE_EXTRA
    states = heap(rows * splits * attend.heads * stride)
    starts, tiles = _cut_into_tiles(cache, rows)
    with parallel(attend.kv_heads * tiles * splits) as task:
        tile = let(task // splits % tiles)
        first, end = (let(load(starts, tile + offset)) for offset in (0, 1))
        kv_head, split = let(task // (splits * tiles)), let(task % splits)
        _attend_tile(isa, cache, queries, states, (first, end), kv_head, (split, splits))

    result = Rows(out, rows, out_width, form)
    for_each_row(rows, lambda row: _write_row(attend, states, splits, result, row))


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
    queries: Buffer,
    states: Buffer,
    tile: tuple[Value, Value],
    kv_head: Value,
    share: tuple[Value, Value],
) -> None:
    attend, (first, end), (split, splits) = cache.attend, tile, share
    group, size = attend.heads // attend.kv_heads, padded_size(attend.head_dim)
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
            work = Segment(isa, cache, queries, row, count, head, heads, kv_head, segment * SEGMENT)
            work.merge_into(states, [state_at(row + token, head) for token in range(count)])

        whole = let((end - first) // tokens)
        with loop(whole) as step:
            attend_rows(let(first + step * tokens), tokens)
        if tokens > 1:
            with loop(end - first - whole * tokens, start=first + whole * tokens) as row:
                attend_rows(row, 1)


def _write_row(attend: Attend, states: Buffer, splits: Value, out: Rows, row: Value) -> None:
    size, groups = padded_size(attend.head_dim), whole_groups(out.width)
    stride = size + STATE_EXTRA
    values = stack(groups * GROUP)
    store(values, (groups - 1) * GROUP, splat(0.0, GROUP))
    with loop(attend.heads) as head:
        at = let((row * splits * attend.heads + head) * stride)
        with loop(splits - 1, start=1) as split:
            merge_state(states, at, states, at + split * attend.heads * stride, size)
        share = splat(let(1.0 / load(states, at + size + 1)), attend.head_dim)
        store(values, head * attend.head_dim, load(states, at, attend.head_dim) * share)
    with loop(groups) as group:
        out.put(row, group, load(values, group * GROUP, GROUP))
