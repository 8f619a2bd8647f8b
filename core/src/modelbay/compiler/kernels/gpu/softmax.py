"""Attention without tensor cores: an online softmax over one page after another.

A block has teams of 64 threads, and a team has up to eight queries. For the scores a thread takes
one slot of the page, and for the weighted values one word of the head. So each key and value is
read once for all of a team's queries, and no sum crosses threads.
"""

import contextlib
import functools
import operator
from collections.abc import Iterator

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, select, when
from modelbay.compiler.kernels.gpu.formulas import Reader
from modelbay.compiler.kernels.gpu.functions import exp, tanh
from modelbay.compiler.kernels.gpu.ir import (
    GpuRegister,
    barrier,
    both,
    ceil_div,
    dot,
    integer,
    load_vector,
    loop,
    real,
    shared,
    store,
    strided_loop,
    unrolled,
    zeros,
)
from modelbay.compiler.kernels.gpu.pages import GpuPageTable
from modelbay.errors import ModelbayError
from modelbay.target import PAGE

MASKED = -1e30
"""The score of a position that the query does not attend to."""
_STRIDE = PAGE + 4  # Between two queries' scores, padded to avoid bank conflicts.
_IN_A_TEAM = 8


@attrs.frozen
class Tiling:
    """The shape of a block's queries: adjacent `tokens`, times `heads` that share a KV head."""

    tokens: int
    heads: int

    @classmethod
    def plan(cls, cache: GpuPageTable, prefill: bool) -> "Tiling":
        gpu, group = cache.gpu, cache.attend.heads // cache.attend.kv_heads
        most = min(gpu.shared_bytes // (4 * (cache.size + _STRIDE + 3)), 4 * _IN_A_TEAM)
        if most == 0:
            raise ModelbayError(
                f"A head of {cache.size} dimensions does not fit the shared memory of {gpu.name}. "
                "Use --device cpu."
            )
        most = most // _IN_A_TEAM * _IN_A_TEAM or most
        heads = max(n for n in range(1, most + 1) if group % n == 0)
        return cls(most // heads if prefill else 1, heads)

    @property
    def teams(self) -> int:
        return ceil_div(self.tokens * self.heads, _IN_A_TEAM)

    @property
    def each(self) -> int:
        """Queries per team."""
        return ceil_div(self.tokens * self.heads, self.teams)

    @property
    def threads(self) -> int:
        return self.teams * PAGE


@attrs.frozen(eq=False)
class GpuScoreParams:
    """The ALiBi slopes, relative position bias and attention sinks, where the model has them."""

    slopes: Reader | None
    bias: Reader | None
    sinks: Reader | None
    reach: int

    def biased(self, score: Value, head: Value, offset: Value) -> Value:
        """Add the position biases to a score. `offset` is the key's position minus the query's."""
        if self.slopes is not None:
            score -= self.slopes(head) * real(maximum(offset, integer(0) - offset))
        if self.bias is not None:
            column = minimum(maximum(offset, -self.reach), self.reach) + self.reach
            score += self.bias(head * (2 * self.reach + 1) + column)
        return score

    def total(self, total: Value, peak: Value, head: Value) -> Value:
        """The softmax's denominator: `total`, plus the weight of the head's sink."""
        return total if self.sinks is None else total + exp(let(self.sinks(head) - peak))


class OnlineSoftmax:
    """A block's running softmax. For each query, `peaks` has the highest score so far, and `totals`
    the sum of the weights."""

    def __init__(
        self, cache: GpuPageTable, scoring: GpuScoreParams, tiling: Tiling, thread: Value
    ) -> None:
        self._cache, self._scoring, self._tiling, self._thread = cache, scoring, tiling, thread
        self._count = count = tiling.teams * tiling.each
        self._queries, self._scores = shared(count * cache.size), shared(count * _STRIDE)
        self.peaks, self.totals, self._rescales = shared(count), shared(count), shared(count)
        self._lane, self._first = let(thread % PAGE), let(thread // PAGE * tiling.each)
        self._turns = ceil_div(cache.value_words, PAGE)
        self._sums = zeros(tiling.each * self._turns * cache.in_a_word)

    def begin(self, queries: Buffer, row: Value, tokens: Value, head: Value) -> None:
        """Load the queries from `row` and `head` on. Padding repeats the last token's queries."""
        cache, heads, self._head = self._cache, self._tiling.heads, head
        with strided_loop(self._count * cache.size, self._thread, self._tiling.threads) as at:
            query = let(at // cache.size)
            own = (row + minimum(query // heads, tokens - 1)) * cache.attend.heads + query % heads
            store(self._queries, at, queries[(own + head) * cache.size + at % cache.size])
        with when(self._thread < self._count):
            store(self.peaks, self._thread, real(MASKED))
            store(self.totals, self._thread, real(0))
        barrier()

    def add_page(self, keys: Value, start: Value, first: Value, last: Value) -> None:
        """Attend rows `first` to `last` over the page at `keys`, from position `start` on."""
        self._score(keys, start, first, last)
        barrier()
        with when(self._thread < self._count):
            before, peak = let(self.peaks[self._thread]), GpuRegister(self.peaks[self._thread])
            with self._own_scores() as scores:
                peak.set(functools.reduce(maximum, scores, peak.get()))
            store(self.peaks, self._thread, peak.get())
            store(self._rescales, self._thread, exp(let(before - peak.get())))
        barrier()
        with unrolled(self._tiling.each) as n:
            at = let((self._first + n) * _STRIDE + self._lane)
            score = let(self._scores[at])
            weight = exp(let(score - self.peaks[self._first + n]))
            store(self._scores, at, select(score == real(MASKED), real(0), weight))
        barrier()
        with when(self._thread < self._count):
            total = GpuRegister(self.totals[self._thread] * self._rescales[self._thread])
            with self._own_scores() as weights:
                total.add(functools.reduce(operator.add, weights))
            store(self.totals, self._thread, total.get())
        written = let(minimum(self._cache.visible(last)[1] - start, PAGE))
        self._add_values(keys, written)
        barrier()

    @contextlib.contextmanager
    def results(self) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over the thread's (query, dimension, sum), not yet divided by the total."""
        in_a_word = self._cache.in_a_word
        with unrolled(self._tiling.each) as n, unrolled(self._turns * in_a_word) as k:
            dim = let((k // in_a_word * PAGE + self._lane) * in_a_word + k % in_a_word)
            with when(dim < self._cache.attend.value_dim):
                yield let(self._first + n), dim, self._sums[n * self._turns * in_a_word + k]

    @contextlib.contextmanager
    def _own_scores(self) -> Iterator[list[Value]]:
        """Loop over the scores of the query whose number is the thread's, four at a time."""
        with loop(PAGE // 4) as step:
            yield load_vector(self._scores, self._thread * (_STRIDE // 4) + step)

    def _score(self, keys: Value, start: Value, first: Value, last: Value) -> None:
        cache, each, cap = self._cache, self._tiling.each, self._cache.attend.softcap
        sums = zeros(each)
        with loop(cache.key_words // 4) as step:
            words = load_vector(cache.pages, keys // 4 + step * PAGE + self._lane)
            key = [value for word in words for value in cache.unpack(word)]
            with unrolled(each) as n:
                at = (self._first + n) * (cache.size // 4) + step * cache.in_a_word
                parts = [load_vector(self._queries, at + k) for k in range(cache.in_a_word)]
                store(sums, n, dot([value for part in parts for value in part], key, sums[n]))
        with unrolled(each) as n:
            row = let(minimum(first + (self._first + n) // self._tiling.heads, last))
            low, high = cache.visible(row)
            score = tanh(sums[n] / real(cap)) * real(cap) if cap else sums[n]
            head = self._head + (self._first + n) % self._tiling.heads
            score = self._scoring.biased(score, head, start + self._lane - cache.position(row))
            seen = both(low <= start + self._lane, start + self._lane < high)
            at = (self._first + n) * _STRIDE + self._lane
            store(self._scores, at, select(seen, score, real(MASKED)))

    def _add_values(self, page: Value, written: Value) -> None:
        cache, each, in_a_word = self._cache, self._tiling.each, self._cache.in_a_word
        with unrolled(each) as n, unrolled(self._turns * in_a_word) as k:
            at = n * self._turns * in_a_word + k
            store(self._sums, at, self._sums[at] * self._rescales[self._first + n])
        with loop(ceil_div(written, 4)) as step, unrolled(self._turns) as turn:
            word = let(minimum(turn * PAGE + self._lane, cache.value_words - 1))
            # A slot that was never written may hold a NaN, which no weight of zero would undo.
            slots = (minimum(step * 4 + k, written - 1) for k in range(4))
            places = (page + cache.layout.value_at(slot, word) for slot in slots)
            four = [cache.unpack(let(cache.pages[at])) for at in places]
            with unrolled(each) as n:
                weights = load_vector(self._scores, (self._first + n) * (_STRIDE // 4) + step)
                for k, column in enumerate(zip(*four, strict=True)):
                    at = (n * self._turns + turn) * in_a_word + k
                    store(self._sums, at, dot(weights, column, self._sums[at]))
