"""Attention on the tensor cores, in float16 with float32 sums.

A warp has up to 16 queries: some heads that share their keys, of some neighbouring tokens. It takes
a strip of slots at a time, and updates its softmax as it goes. Pages lie as the instruction wants
them, so keys and values go straight to registers. Thread 4g + t has the queries g and g + 8.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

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
    WARP,
    Register,
    barrier,
    both,
    ceil_div,
    launch,
    load_vector,
    local,
    loop,
    real,
    shared,
    spread,
    store,
    unrolled,
    word,
    zeros,
)
from modelbay.compiler.kernels.gpu.pages import STRIP, Cache, slot_of
from modelbay.compiler.kernels.gpu.rows import Rows
from modelbay.compiler.kernels.gpu.softmax import HIDDEN, Scoring
from modelbay.compiler.kernels.gpu.splits import Splits, merged
from modelbay.target import PAGE

_QUERIES = 16
_HALVES = "f16", "f16"
TUNE = {"prefill": 4, "decode": 8, "busy": 264, "prefetch": 1}


def prefill(cache: Cache, scoring: Scoring, queries: Buffer, out: Rows, rows: Value) -> None:
    """Every row has a block, but only those at which a tile begins have work."""
    attend, heads, warps = cache.attend, _heads(cache), TUNE["prefill"]
    each = _QUERIES // heads
    with launch(warps * WARP, rows, attend.heads // heads) as (thread, number, part):
        row, skipped = let(rows - 1 - number), let(thread // WARP * each)  # The longest first.
        with cache.if_tile_begins(row, warps * each) as room:
            tokens = cache.rows_of_sequence(row, skipped, minimum(skipped + each, room))
            with when(tokens > 0):
                softmax = _Softmax(
                    cache, scoring, thread, (let(row + skipped), tokens, part * heads)
                )
                softmax.walk(queries, 0, 1)
                for query in softmax.queries:
                    whole = scoring.total(query.total.get(), query.peak.get(), query.head)
                    factor = let(real(1) / whole)
                    with (
                        when(query.number < tokens * heads),
                        softmax.results(query) as (dim, value),
                    ):
                        out.store(
                            query.row, let(query.head * attend.value_dim + dim), value * factor
                        )


def decode(cache: Cache, scoring: Scoring, queries: Buffer, out: Rows, rows: Value) -> None:
    """A block's warps share a token's strips, and so do several blocks if there are many."""
    attend, heads, size = cache.attend, _heads(cache), cache.attend.value_dim
    parts, stride = attend.heads // heads, size + 2
    warps = min(TUNE["decode"], cache.gpu.shared_bytes // (4 * heads * stride) // 2 * 2)
    splits = Splits(cache, rows, warps * STRIP // PAGE, maximum(TUNE["busy"] // (rows * parts), 1))
    with launch(warps * WARP, rows, parts, splits.count) as (thread, row, part, split):
        states, own = shared(warps * heads * stride), let(thread // WARP)
        softmax = _Softmax(cache, scoring, thread, (row, 1, part * heads))
        softmax.walk(
            queries, split * warps + own, splits.count * warps, prefetch=bool(TUNE["prefetch"])
        )
        for query in softmax.queries[: ceil_div(heads, 8)]:
            with when(query.number < heads):
                at = let((own * heads + query.number) * stride)
                store(states, at + size, query.peak.get())
                store(states, at + size + 1, query.total.get())
                with softmax.results(query) as (dim, value):
                    store(states, at + dim, value)
        barrier()
        with spread(heads * size, thread, warps * WARP) as number:
            dim, head = let(number % size), let(part * heads + number // size)
            fields = dim, size, size + 1
            value, peak, total = state = merged(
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


def _heads(cache: Cache) -> int:
    group = cache.attend.heads // cache.attend.kv_heads
    return max(n for n in range(1, _QUERIES + 1) if group % n == 0)


class _Query:
    """One of a thread's two. Spare places repeat the last token's."""

    def __init__(self, cache: Cache, tile: tuple[Value, Value, Value], g: Value, side: int) -> None:
        (row, tokens, head), heads = tile, _heads(cache)
        self.side, self.number = side, let(g + 8 * side)
        self.row = let(row + minimum(self.number // heads, tokens - 1))
        self.head, self.position = let(head + self.number % heads), let(cache.position(self.row))
        self.low, self.high = cache.visible(self.row)
        self.peak, self.total = Register(real(HIDDEN)), Register(real(0))


class _Softmax:
    def __init__(
        self, cache: Cache, scoring: Scoring, thread: Value, tile: tuple[Value, Value, Value]
    ) -> None:
        """`tile` is the first row, the number of tokens, and the first head."""
        self._cache, self._scoring, self._tile = cache, scoring, tile
        self._lane, self._t = let(thread % WARP), let(thread % 4)
        self.queries = [_Query(cache, tile, self._lane // 4, side) for side in (0, 1)]
        self._runs, self._eights = cache.key_words // 16, cache.value_words // 4
        self._q, self._sums = local(self._runs * 8, "uint32"), zeros(self._eights * 4)

    def walk(self, queries: Buffer, first: Value, stride: Value, prefetch: bool = False) -> None:
        """Through the n-th of every so many strips that the tile sees."""
        cache, (row, tokens, head) = self._cache, self._tile
        self._load(queries)
        kv_head = let(head // (cache.attend.heads // cache.attend.kv_heads))
        low, end = let(cache.visible(row)[0] // STRIP + first), cache.visible(row + tokens - 1)[1]
        with loop(let(ceil_div(ceil_div(end, STRIP) - low, stride))) as step:
            start = let((low + step * stride) * STRIP)
            page, slot = cache.keys_at(row, kv_head, start // PAGE), start % PAGE
            keys = let(page + slot * cache.key_words)
            values = let(page + PAGE * cache.key_words + slot * cache.value_words)
            if prefetch:
                with spread(cache.value_words, self._lane, WARP) as line:
                    ptx.prefetch(cache.pages, values + line * STRIP)
            scores = self._score(keys)
            for query in self.queries:
                self._weigh(query, scores, start)
            self._add_values(scores, values, let(end - start))
        for query in self.queries:
            query.total.set(_across(query.total.get(), operator.add))

    @contextlib.contextmanager
    def results(self, query: _Query) -> Iterator[tuple[Value, Value]]:
        """A loop over the thread's (dimension, sum), not yet divided by the total."""
        with unrolled(self._eights) as eight, unrolled(2) as n:
            dim = let(eight * 8 + self._t * 2 + n)
            with when(dim < self._cache.attend.value_dim):
                yield dim, self._sums[eight * 4 + query.side * 2 + n]

    def _load(self, queries: Buffer) -> None:
        cache = self._cache
        for query in self.queries:
            first = let((query.row * cache.attend.heads + query.head) * (cache.size // 4))
            with unrolled(self._runs) as run, unrolled(2) as half:
                four = load_vector(queries, first + run * 8 + self._t * 2 + half)
                for n in (0, 1):
                    pair = ptx.pack_pair("f16", *four[2 * n :][:2])
                    store(self._q, (run * 2 + half) * 4 + n * 2 + query.side, pair)

    def _score(self, keys: Value) -> Buffer:
        """[8 slots][query][2]"""
        scores = zeros(STRIP // 2)
        with unrolled(self._runs) as run, unrolled(STRIP // 8) as eight:
            at = keys // 4 + (eight * self._runs + run) * WARP + self._lane
            key = load_vector(self._cache.pages, at)
            for half in (0, 1):
                q = [self._q[(run * 2 + half) * 4 + n] for n in range(4)]
                ptx.multiply_add(_HALVES, scores, eight * 4, [*q, *key[2 * half :][:2]])
        return scores

    def _weigh(self, query: _Query, scores: Buffer, start: Value) -> None:
        """Turn a query's scores into weights, and fade what it has so far."""
        cap, before = self._cache.attend.softcap, let(query.peak.get())
        with unrolled(STRIP // 8) as eight, unrolled(2) as n:
            at, position = eight * 4 + query.side * 2 + n, let(start + eight * 8 + self._t * 2 + n)
            score = tanh(scores[at] / real(cap)) * real(cap) if cap else scores[at]
            score = self._scoring.biased(score, query.head, position - query.position)
            seen = both(query.low <= position, position < query.high)
            store(scores, at, select(seen, score, real(2 * HIDDEN)))  # Far below any peak.
            query.peak.set(maximum(query.peak.get(), scores[at]))
        query.peak.set(_across(query.peak.get(), maximum))
        fade = ptx.exp(before - query.peak.get())
        query.total.set(query.total.get() * fade)
        with unrolled(STRIP // 8) as eight, unrolled(2) as n:
            at = eight * 4 + query.side * 2 + n
            store(scores, at, ptx.exp(scores[at] - query.peak.get()))
            query.total.add(scores[at])
        with unrolled(self._eights) as eight, unrolled(2) as n:
            at = eight * 4 + query.side * 2 + n
            store(self._sums, at, self._sums[at] * fade)

    def _add_values(self, weights: Buffer, values: Value, written: Value) -> None:
        pairs = [ptx.pack_pair("f16", weights[n], weights[n + 1]) for n in range(0, STRIP // 2, 2)]
        # A slot that was never written may hold a NaN, which no weight of zero would undo.
        left = [let(written - slot_of(self._t, n)) for n in range(4)]
        masks = [
            let(select(n > 1, word(2**32 - 1), select(n > 0, word(0xFFFF), word(0)))) for n in left
        ]
        with unrolled(self._eights) as eight:
            words = load_vector(self._cache.pages, values // 4 + eight * WARP + self._lane)
            for half in (0, 1):
                value = [words[n] & masks[n] for n in (2 * half, 2 * half + 1)]
                ptx.multiply_add(_HALVES, self._sums, eight * 4, [*pairs[4 * half :][:4], *value])


def _across(value: Value, combine: Value) -> Value:
    """Of the four threads that share a query."""
    return functools.reduce(lambda x, d: let(combine(x, ptx.exchange(x, d))), (1, 2), let(value))
