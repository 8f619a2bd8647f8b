"""Attention of a few queries over one segment of a sequence, and the merging of segments.

A segment is a fixed range of positions. Each gets its own softmax, and the partial results are
merged in order. A row's result therefore depends neither on the number of threads nor on the other
rows in the batch.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, branch, let, maximum, minimum, when
from modelbay.compiler.kernels.cpu.formulas import View, read
from modelbay.compiler.kernels.cpu.functions import exp, tanh
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    aligned_stack,
    cast,
    fma,
    fold_lanes,
    index,
    load,
    loop,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.pages import CpuPageTable, padded_size
from modelbay.layers.operations import Attend
from modelbay.target import PAGE, Isa

SEGMENT = 8 * PAGE
LOWEST = -1e30
STATE_EXTRA = 16
"""A softmax state is the weighted sum of the values, then this many more floats. The first two are
the highest score and the sum of the weights."""
RUN = 32
"""The number of scores that the softmax processes as one vector."""

Span = tuple[Value, Value]
"""A half-open range: (start, end)."""


def clear_state(states: Buffer, at: Value, size: int) -> None:
    store(states, at, splat(0.0, size + STATE_EXTRA))
    store(states, at + size, splat(LOWEST, 1))


def merge_state(into: Buffer, at: Value, other: Buffer, other_at: Value, size: int) -> None:
    """Merge the softmax state in `other` into the one in `into`. An empty state changes no bit."""
    tops = let(load(into, at + size)), let(load(other, other_at + size))
    top = let(maximum(*tops))
    keep, add = (exp(each - top) for each in tops)
    for offset, lanes in [*((column, 16) for column in range(0, size, 16)), (size + 1, 1)]:
        kept = load(into, at + offset, lanes) * splat(keep, lanes)
        store(
            into, at + offset, fma(load(other, other_at + offset, lanes), splat(add, lanes), kept)
        )
    store(into, at + size, top)


@attrs.frozen(eq=False)
class CpuScoreParams:
    """The ALiBi slopes, relative position bias and attention sinks, where the model has them."""

    slopes: View | None
    bias: View | None
    sinks: View | None


@attrs.frozen(eq=False)
class Queries:
    """`count` consecutive queries that share a KV head. A query is a pair of a row and a head."""

    buffer: Buffer
    kv_head: Value
    first: Value
    """The first one's index among this KV head's queries of all rows; heads vary fastest."""
    count: int
    valid: Value
    """How many are real. The rest repeat the last real one."""
    following: tuple[Value, Value, Value] | None
    """The (row, KV head, first page) of the segment that is read next, for prefetching. It is set
    only in decode, where keys and values come from main memory."""

    @property
    def decoding(self) -> bool:
        return self.following is not None


@attrs.frozen(eq=False)
class Segment(abc.ABC):
    """Attention of `queries` over the segment that begins at position `start`.

    Each subclass implements the layout and the arithmetic of one kind of KV cache.
    """

    isa: Isa
    cache: CpuPageTable
    scoring: CpuScoreParams
    queries: Queries
    start: Value

    def merge_into(self, states: Buffer, state_at: Callable[[Value, Value], Value]) -> None:
        """Attend, and merge each query's result into `states` at `state_at(row, head)`."""
        count, size = self.queries.count, padded_size(self.cache.attend.value_dim)
        low, high = (
            self._visible(self.row_and_head(0)[0])[0],
            self._visible(self.row_and_head(count - 1)[0])[1],
        )
        read, stride = (let(maximum(low, 0)), let(minimum(high, SEGMENT))), size + STATE_EXTRA
        with when(read[0] < read[1]):
            pages = (let(read[0] // PAGE), let((read[1] + PAGE - 1) // PAGE))
            scores, own = aligned_stack((count + 2) * SEGMENT), aligned_stack(count * stride)
            self.score(scores, pages, let((read[1] + RUN - 1) // RUN * RUN))
            with loop(count) as query:
                (row, head), at = self.row_and_head(query), query * SEGMENT
                runs = ScoreRow(scores, at, read, self._visible(row))
                top = self._finish_scores(runs, row, head)
                store(own, query * stride + size, top)
                store(own, query * stride + size + 1, self.weigh(runs, top))
            self.add_values(own, stride, scores, pages, read)
            with loop(self.queries.valid) as query:
                merge_state(
                    states, let(state_at(*self.row_and_head(query))), own, query * stride, size
                )

    @staticmethod
    @abc.abstractmethod
    def page_size(attend: Attend) -> int:
        """The elements of one KV head in one page."""

    @staticmethod
    @abc.abstractmethod
    def query_size(attend: Attend) -> int:
        """The floats that `keep_queries` writes for each head."""

    @staticmethod
    @abc.abstractmethod
    def keep_queries(attend: Attend, queries: View, into: Buffer, at: Value) -> None:
        """Save a row's queries in the layout that `score` reads."""

    @staticmethod
    @abc.abstractmethod
    def append(cache: CpuPageTable, keys: View, values: View, block: Buffer, row: Value) -> None:
        """Store a row's keys and values, each [kv head, size], in the cache."""

    @abc.abstractmethod
    def score(self, scores: Buffer, pages: Span, end: Value) -> None:
        """Write the scores [query][SEGMENT] for the segment's `pages`, at least to slot `end`."""

    @abc.abstractmethod
    def weigh(self, runs: "ScoreRow", top: Value) -> Value:
        """Turn a query's scores into softmax weights, zero where masked, and return their sum.

        The weights stay in the query's row of the scores' buffer, which ends with two spare rows.
        """

    @abc.abstractmethod
    def add_values(
        self, out: Buffer, stride: int, weights: Buffer, pages: Span, read: Span
    ) -> None:
        """Write each query's weighted sum of the values in the slots `read`, `stride` apart."""

    def after_cap(self, scores: Value, runs: "ScoreRow", slot: Value) -> Value:
        """Add to soft-capped scores the term that `score` adds itself when there is no cap."""
        return scores

    def row_and_head(self, query: Value) -> tuple[Value, Value]:
        """The row and the head of the n-th query."""
        own, group = self.queries, self.cache.attend.heads // self.cache.attend.kv_heads
        number = let(own.first + minimum(index(query), own.valid - 1))
        return let(number // group), let(own.kv_head * group + number % group)

    def query_starts(self, size: int) -> list[Value]:
        pairs = map(self.row_and_head, range(self.queries.count))
        return [let((row * self.cache.attend.heads + head) * size) for row, head in pairs]

    def keys_at(self, page: Value) -> Value:
        return self.cache.keys_at(
            self.row_and_head(0)[0], self.queries.kv_head, self.start // PAGE + page
        )

    def columns_at_once(self, columns: int) -> int:
        """The widest tile that divides `columns` and whose accumulators fit in registers."""
        vectors = columns // self.isa.lanes
        # The columns themselves take registers too.
        most = max(1, (self.isa.accumulators + 2) // (self.queries.count + 1))
        return max(n for n in range(1, most + 1) if vectors % n == 0) * self.isa.lanes

    def zeros(self, width: int, dtype: str) -> list[list[CpuRegister]]:
        """Zeroed accumulators, as [vector of columns][query]."""
        zero, columns = splat(0, self.isa.lanes, dtype), range(width // self.isa.lanes)
        return [[CpuRegister(zero) for _ in range(self.queries.count)] for _ in columns]

    def _visible(self, row: Value) -> Span:
        low, high = self.cache.visible(row)
        return let(low - self.start), let(high - self.start)

    def _finish_scores(self, runs: "ScoreRow", row: Value, head: Value) -> Value:
        """Apply the soft cap, the biases and the mask to a query's scores. Return the highest."""
        softcap, tops = self.cache.attend.softcap, CpuRegister(splat(LOWEST, RUN))
        if softcap or self.scoring.slopes is not None or self.scoring.bias is not None:
            with runs.each() as slot:
                if softcap:
                    capped = tanh(runs.get(slot) * splat(1 / softcap, RUN))
                    runs.put(slot, self.after_cap(capped * splat(softcap, RUN), runs, slot))
                for bias in self._biases(row, head, slot):
                    runs.put(slot, runs.get(slot) + bias)
        runs.mask(LOWEST)
        with runs.each() as slot:
            tops.set(maximum(tops.get(), runs.get(slot)))
        return fold_lanes(tops.get(), maximum)

    def _biases(self, row: Value, head: Value, slot: Value) -> Iterator[Value]:
        """The position biases of a query, for the `RUN` keys from `slot` on."""
        slopes, table, reach = self.scoring.slopes, self.scoring.bias, self.cache.attend.bias_reach
        if slopes is None and table is None:
            return
        first = let((self.start + slot - self.cache.position(row)).astype("int32"))
        offsets = let(tirx.Ramp(first, 1, RUN))
        if slopes is not None:
            distances = cast(maximum(offsets, splat(0, RUN, "int32") - offsets), "float32")
            yield distances * splat(read(slopes, [head]) * -1.0, RUN)
        if table is not None and reach is not None:
            biases = aligned_stack(RUN)

            def one_by_one() -> None:
                with loop(RUN) as lane:
                    column = minimum(maximum(index(first) + lane, -reach), reach) + reach
                    store(biases, lane, read(table, [head, column]))

            branch(
                tirx.all(first >= -reach, first + RUN <= reach + 1),
                lambda: store(biases, 0, read(table, [head, index(first) + reach], -1, RUN)),
                one_by_one,
            )
            yield load(biases, 0, RUN)


class ScoreRow:
    """One query's scores, in runs of `RUN` slots.

    They cover the slots `read` by any of the `Queries`. This query attends only to the `visible`
    ones.
    """

    def __init__(self, scores: Buffer, at: Value, read: Span, visible: Span) -> None:
        self.scores, self.at, self._first = scores, at, let(read[0] // RUN)
        self._count = let((read[1] + RUN - 1) // RUN - self._first)
        self._visible = visible

    @contextlib.contextmanager
    def each(self) -> Iterator[Value]:
        """A loop over the first slot of each run."""
        with loop(self._count, start=self._first) as run:
            yield let(run * RUN)

    def get(self, slot: Value) -> Value:
        return load(self.scores, self.at + slot, RUN)

    def put(self, slot: Value, values: Value) -> None:
        store(self.scores, self.at + slot, values)

    def mask(self, fill: float) -> None:
        """Overwrite the slots that the query does not attend to."""
        first, end = self._first * RUN, (self._first + self._count) * RUN
        low = let(minimum(maximum(self._visible[0], first), end))
        for start, stop in ((first, low), (maximum(self._visible[1], low), end)):
            with loop(stop - start, start=start) as slot:
                store(self.scores, self.at + slot, splat(fill, 1))
