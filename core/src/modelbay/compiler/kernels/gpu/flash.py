"""FlashAttention on tensor cores, in float16 with float32 sums.

A warp has up to 16 queries: adjacent tokens, times heads that share a KV head. It runs an online
softmax over one strip of 32 slots at a time. Pages are laid out as `mma` reads them, so keys and
values go straight to registers. Thread 4g + t has the queries g and g + 8.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    branch,
    let,
    maximum,
    minimum,
    select,
    when,
)
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.functions import tanh
from modelbay.compiler.kernels.gpu.ir import (
    BUSY_BLOCKS,
    WARP,
    GpuRegister,
    barrier,
    both,
    ceil_div,
    launch,
    load_vector,
    local,
    loop,
    real,
    shared,
    store,
    strided_loop,
    unrolled,
    word,
    zeros,
)
from modelbay.compiler.kernels.gpu.overlap import wait_for_inputs
from modelbay.compiler.kernels.gpu.pages import STRIP, GpuPageTable, slot_of
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.compiler.kernels.gpu.softmax import MASKED, GpuScoreParams
from modelbay.compiler.kernels.gpu.splits import Splits, merge_states
from modelbay.target import PAGE

_QUERIES = 16
_HALVES = "f16", "f16"
_WARPS, _STAGES = 4, 2
_SPLIT_PAGES = 4
"""In decode, a context is split between at most one block for every so many pages."""


def prefill(
    cache: GpuPageTable, scoring: GpuScoreParams, queries: Buffer, out: GpuRows, rows: Value
) -> None:
    """A block is launched for every row, but only those of a tile's first row do any work."""
    attend, heads, warps = cache.attend, _heads(cache), _WARPS
    each, words = _QUERIES // heads, STRIP * (cache.key_words + cache.value_words)
    stages = min(_STAGES, cache.gpu.shared_bytes // (4 * words))
    with launch(warps * WARP, rows, attend.heads // heads) as (thread, number, part):
        staged = shared(stages * words, "uint32")
        row = let(rows - 1 - number)  # The tiles with the longest context start first.
        with cache.if_tile_begins(row, warps * each) as max_rows:
            tokens, skipped = cache.rows_of_sequence(row, max_rows), let(thread // WARP * each)
            first = let(row + minimum(skipped, tokens - 1))
            own = let(maximum(minimum(tokens - skipped, each), 1))
            softmax = _WarpSoftmax(cache, scoring, thread, (first, own, part * heads))
            softmax.load(queries)
            strips = _Strips(cache, row, tokens, part * heads)

            def stage(step: Value) -> None:
                with when(step < strips.count):
                    to = step % stages * words
                    for start, size in zip(
                        strips.places(step), (cache.key_words, cache.value_words), strict=True
                    ):
                        with strided_loop(size * STRIP // 4, thread, warps * WARP) as four:
                            ptx.begin_copy(staged, to + four * 4, cache.pages, start + four * 4)
                        to += size * STRIP
                ptx.commit_copies()

            with unrolled(stages - 1) as step:
                stage(step)
            with loop(strips.count) as step:
                if stages == 1:
                    barrier()
                    stage(step)
                ptx.await_copies(max(stages - 2, 0))
                barrier()
                if stages > 1:
                    stage(let(step + stages - 1))
                keys = let(step % stages * words)
                softmax.add(staged, (keys, keys + STRIP * cache.key_words), strips, step)
            softmax.finish()
            for query in softmax.queries:
                whole = scoring.total(query.total.get(), query.peak.get(), query.head)
                factor, wanted = let(real(1) / whole), query.number < (tokens - skipped) * heads
                with (
                    when(both(wanted, query.number < each * heads)),
                    softmax.results(query) as (dim, value),
                ):
                    out.store(query.row, let(query.head * attend.value_dim + dim), value * factor)


def decode(
    cache: GpuPageTable, scoring: GpuScoreParams, queries: Buffer, out: GpuRows, rows: Value
) -> None:
    """A block's warps share a token's strips. A long context is also split between blocks."""
    attend, heads, size = cache.attend, _heads(cache), cache.attend.value_dim
    parts, stride = attend.heads // heads, size + 2
    warps = min(_WARPS, cache.gpu.shared_bytes // (4 * heads * stride) // 2 * 2)
    splits = Splits(cache, rows, _SPLIT_PAGES, maximum(BUSY_BLOCKS // (rows * parts), 1))
    with launch(warps * WARP, rows, parts, splits.count) as (thread, row, part, split):
        states, own = shared(warps * heads * stride), let(thread // WARP)
        softmax = _WarpSoftmax(cache, scoring, thread, (row, 1, part * heads))
        strips = _Strips(cache, row, 1, part * heads, (split * warps + own, splits.count * warps))
        strips.prefetch(0, thread % WARP)
        wait_for_inputs(cache.gpu)
        softmax.load(queries)
        with loop(strips.count) as step:
            strips.prefetch(step + 1, thread % WARP)
            softmax.add(cache.pages, strips.places(step), strips, step)
        softmax.finish()
        for query in softmax.queries[: ceil_div(heads, 8)]:
            with when(query.number < heads):
                at = let((own * heads + query.number) * stride)
                store(states, at + size, query.peak.get())
                store(states, at + size + 1, query.total.get())
                with softmax.results(query) as (dim, value):
                    store(states, at + dim, value)
        barrier()
        with strided_loop(heads * size, thread, warps * WARP) as number:
            dim, head = let(number % size), let(part * heads + number // size)
            fields = dim, size, size + 1
            value, peak, total = state = merge_states(
                warps, lambda n: [states[(n * heads + number // size) * stride + f] for f in fields]
            )
            branch(
                splits.count == 1,
                lambda: out.store(
                    row, let(head * size + dim), value / scoring.total(total, peak, head)
                ),
                lambda: splits.keep(row, head, split, dim, state),
            )
    with when(splits.count > 1):
        splits.merge(scoring, out)


def _heads(cache: GpuPageTable) -> int:
    """How many of the heads that share a KV head one warp takes."""
    group = cache.attend.heads // cache.attend.kv_heads
    return max(n for n in range(1, _QUERIES + 1) if group % n == 0)


class _Strips:
    """The strips that `tokens` rows attend to. `share` = (n, m) takes every m-th from the n-th."""

    def __init__(
        self,
        cache: GpuPageTable,
        row: Value,
        tokens: Value,
        head: Value,
        share: tuple[Value, Value] = (0, 1),
    ) -> None:
        self._cache, self._row, self._stride = cache, row, share[1]
        self._kv_head = let(head // (cache.attend.heads // cache.attend.kv_heads))
        self._first = let(cache.visible(row)[0] // STRIP + share[0])
        self.end = cache.visible(row + tokens - 1)[1]
        self.count = let(ceil_div(ceil_div(self.end, STRIP) - self._first, self._stride))

    def start(self, step: Value) -> Value:
        return let((self._first + step * self._stride) * STRIP)

    def places(self, step: Value) -> tuple[Value, Value]:
        """The offsets of a strip's keys and of its values."""
        cache, start = self._cache, self.start(step)
        page, slot = cache.keys_at(self._row, self._kv_head, start // PAGE), start % PAGE
        values = page + PAGE * cache.key_words + slot * cache.value_words
        return let(page + slot * cache.key_words), let(values)

    def prefetch(self, step: Value, lane: Value) -> None:
        with when(step < self.count):
            sizes = self._cache.key_words, self._cache.value_words
            for start, lines in zip(self.places(step), sizes, strict=True):
                with strided_loop(lines, lane, WARP) as line:
                    ptx.prefetch(self._cache.pages, start + line * STRIP)


class _Query:
    """One of a thread's two queries, with its softmax state. Padding repeats the last token's."""

    def __init__(
        self, cache: GpuPageTable, tile: tuple[Value, Value, Value], g: Value, side: int
    ) -> None:
        (row, tokens, head), heads = tile, _heads(cache)
        self.side, self.number = side, let(g + 8 * side)
        self.row = let(row + minimum(self.number // heads, tokens - 1))
        self.head, self.position = let(head + self.number % heads), let(cache.position(self.row))
        self.low, self.high = cache.visible(self.row)
        self.peak, self.total = GpuRegister(real(MASKED)), GpuRegister(real(0))


class _WarpSoftmax:
    """A warp's online softmax, with its queries and sums in registers."""

    def __init__(
        self,
        cache: GpuPageTable,
        scoring: GpuScoreParams,
        thread: Value,
        tile: tuple[Value, Value, Value],
    ) -> None:
        """`tile` is the first row, the number of tokens, and the first head."""
        self._cache, self._scoring = cache, scoring
        self._lane, self._t = let(thread % WARP), let(thread % 4)
        self.queries = [_Query(cache, tile, self._lane // 4, side) for side in (0, 1)]
        self._runs, self._eights = cache.key_words // 16, cache.value_words // 4
        self._q, self._sums = local(self._runs * 8, "uint32"), zeros(self._eights * 4)

    def add(self, source: Buffer, places: Sequence[Value], strips: _Strips, step: Value) -> None:
        """Attend over one strip, whose keys and values lie at the offsets `places` in `source`."""
        scores, start = self._score(source, places[0]), strips.start(step)
        for query in self.queries:
            self._weigh(query, scores, start)
        self._add_values(scores, source, places[1], let(strips.end - start))

    def finish(self) -> None:
        for query in self.queries:
            query.total.set(_reduce_query(query.total.get(), operator.add))

    @contextlib.contextmanager
    def results(self, query: _Query) -> Iterator[tuple[Value, Value]]:
        """A loop over the thread's (dimension, sum), not yet divided by the total."""
        with unrolled(self._eights) as eight, unrolled(2) as n:
            dim = let(eight * 8 + self._t * 2 + n)
            with when(dim < self._cache.attend.value_dim):
                yield dim, self._sums[eight * 4 + query.side * 2 + n]

    def load(self, queries: Buffer) -> None:
        cache = self._cache
        for query in self.queries:
            first = let((query.row * cache.attend.heads + query.head) * (cache.size // 4))
            with unrolled(self._runs) as run, unrolled(2) as half:
                four = load_vector(queries, first + run * 8 + self._t * 2 + half)
                for n in (0, 1):
                    pair = ptx.pack_pair("f16", *four[2 * n :][:2])
                    store(self._q, (run * 2 + half) * 4 + n * 2 + query.side, pair)

    def _score(self, source: Buffer, keys: Value) -> Buffer:
        """The thread's scores for a strip, as [run of 8 slots][query][2 slots]."""
        scores = zeros(STRIP // 2)
        with unrolled(self._runs) as run, unrolled(STRIP // 8) as eight:
            at = keys // 4 + (eight * self._runs + run) * WARP + self._lane
            key = load_vector(source, at)
            for half in (0, 1):
                q = [self._q[(run * 2 + half) * 4 + n] for n in range(4)]
                ptx.multiply_add(_HALVES, scores, eight * 4, [*q, *key[2 * half :][:2]])
        return scores

    def _weigh(self, query: _Query, scores: Buffer, start: Value) -> None:
        """Turn a query's scores into weights, and rescale its sums so far to the new maximum."""
        cap, before = self._cache.attend.softcap, let(query.peak.get())
        with unrolled(STRIP // 8) as eight, unrolled(2) as n:
            at, position = eight * 4 + query.side * 2 + n, let(start + eight * 8 + self._t * 2 + n)
            score = tanh(scores[at] / real(cap)) * real(cap) if cap else scores[at]
            score = self._scoring.biased(score, query.head, position - query.position)
            seen = both(query.low <= position, position < query.high)
            store(scores, at, select(seen, score, real(2 * MASKED)))  # Far below any maximum.
            query.peak.set(maximum(query.peak.get(), scores[at]))
        query.peak.set(_reduce_query(query.peak.get(), maximum))
        rescale = ptx.exp(before - query.peak.get())
        query.total.set(query.total.get() * rescale)
        with unrolled(STRIP // 8) as eight, unrolled(2) as n:
            at = eight * 4 + query.side * 2 + n
            store(scores, at, ptx.exp(scores[at] - query.peak.get()))
            query.total.add(scores[at])
        with unrolled(self._eights) as eight, unrolled(2) as n:
            at = eight * 4 + query.side * 2 + n
            store(self._sums, at, self._sums[at] * rescale)

    def _add_values(self, weights: Buffer, source: Buffer, values: Value, written: Value) -> None:
        pairs = [ptx.pack_pair("f16", weights[n], weights[n + 1]) for n in range(0, STRIP // 2, 2)]
        # A slot that was never written may hold a NaN, which no weight of zero would undo.
        left = [let(written - slot_of(self._t, n)) for n in range(4)]
        masks = [
            let(select(n > 1, word(2**32 - 1), select(n > 0, word(0xFFFF), word(0)))) for n in left
        ]
        with unrolled(self._eights) as eight:
            words = load_vector(source, values // 4 + eight * WARP + self._lane)
            for half in (0, 1):
                value = [words[n] & masks[n] for n in (2 * half, 2 * half + 1)]
                ptx.multiply_add(_HALVES, self._sums, eight * 4, [*pairs[4 * half :][:4], *value])


def _reduce_query(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Reduce a value over the four threads that share a query."""
    return functools.reduce(lambda x, d: let(combine(x, ptx.exchange(x, d))), (1, 2), let(value))
