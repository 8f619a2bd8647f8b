"""Attention of a few queries over one segment of a sequence, and the merging of segments.

A segment is a fixed range of positions. Its softmax is taken on its own, and segments are merged
in order, so a row's result is the same whether its segments go to one thread or to many, and
whichever rows go with it.
"""

from collections.abc import Iterator

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, select, when
from modelbay.compiler.kernels.cpu.formulas import View, read
from modelbay.compiler.kernels.cpu.functions import exp, tanh
from modelbay.compiler.kernels.cpu.ir import (
    Register,
    aligned_stack,
    cast,
    fma,
    fold_lanes,
    index,
    llvm,
    load,
    loop,
    prefetch,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.pages import Cache, padded_size
from modelbay.target import PAGE, Isa

SEGMENT = 4 * PAGE
LOWEST = -1e30
STATE_EXTRA = 16
"""A softmax state is the weighted values, then the highest score and the sum of the weights."""


def clear_state(states: Buffer, at: Value, size: int) -> None:
    store(states, at, splat(0.0, size + STATE_EXTRA))
    store(states, at + size, splat(LOWEST, 1))


def merge_state(into: Buffer, at: Value, other: Buffer, other_at: Value, size: int) -> None:
    """Add one state to another. Merging with an empty state changes no bit."""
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
class Scoring:
    """The learned numbers that enter the scores, where the model has them."""

    slopes: View | None
    bias: View | None
    sinks: View | None


@attrs.frozen(eq=False)
class Segment:
    """`tokens` neighbouring rows times `heads` query heads of one KV head, over one segment."""

    isa: Isa
    cache: Cache
    scoring: Scoring
    queries: Buffer
    row: Value
    tokens: int
    head: Value
    heads: int
    kv_head: Value
    start: Value

    def merge_into(self, states: Buffer, places: list[Value]) -> None:
        """`places` holds the position of each query's state, token by token."""
        ranges = [self.cache.visible(self.row + token) for token in range(self.tokens)]
        ranges = [(let(low - self.start), let(high - self.start)) for low, high in ranges]
        low, high = let(maximum(ranges[0][0], 0)), let(minimum(ranges[-1][1], SEGMENT))
        size = padded_size(self.cache.attend.value_dim)
        stride = size + STATE_EXTRA
        with when(low < high):
            pages = (let(low // PAGE), let((high + PAGE - 1) // PAGE))
            weights, own = aligned_stack(self._count * SEGMENT), aligned_stack(self._count * stride)
            self._scores(weights, pages, high)
            for token, visible in enumerate(ranges):
                with loop(self.heads, start=token * self.heads) as query:
                    who = self.row + token, self.head + query - token * self.heads
                    top, total = self._softmax(weights, query * SEGMENT, (low, high), visible, who)
                    store(own, query * stride + size, top)
                    store(own, query * stride + size + 1, total)
            self._values(own, stride, weights, pages, (low, high))
            for token, place in enumerate(places):
                with loop(self.heads) as head:
                    own_at = (token * self.heads + head) * stride
                    merge_state(states, place + head * stride, own, own_at, size)

    @property
    def _count(self) -> int:
        return self.tokens * self.heads

    def _keys_at(self, page: Value) -> Value:
        return self.cache.keys_at(self.row, self.kv_head, self.start // PAGE + page)

    def _scores(self, scores: Buffer, pages: tuple[Value, Value], end: Value) -> None:
        shape = self.cache.attend
        queries = [
            ((self.row + token) * shape.heads + self.head + head) * shape.head_dim
            for token in range(self.tokens)
            for head in range(self.heads)
        ]
        first_keys = self._keys_at(pages[0])
        first_values = first_keys + self.cache.values_offset
        with loop(shape.head_dim) as step:
            self._prefetch(first_keys + step * PAGE, PAGE)
        with loop(pages[1] - pages[0], start=pages[0]) as page:
            keys = self._keys_at(page)
            upcoming = let(select(page + 1 < pages[1], self._keys_at(page + 1), first_values))
            width = self._columns_at_once(PAGE)
            with loop((minimum(end - page * PAGE, PAGE) + width - 1) // width) as part:
                sums = self._zeros(width)
                with loop(shape.head_dim) as step:
                    self._prefetch(upcoming + (part * shape.head_dim + step) * width, width)
                    factors = [load(self.queries, query + step) for query in queries]
                    self._accumulate(sums, factors, keys + step * PAGE + part * width)
                self._write(sums, scores, page * PAGE + part * width, SEGMENT)

    def _softmax(
        self,
        scores: Buffer,
        at: Value,
        read: tuple[Value, Value],
        visible: tuple[Value, Value],
        query: tuple[Value, Value],
    ) -> tuple[Value, Value]:
        """Turn one query's scores into weights in place; return their reference score and sum.

        All that will be `read` gets a weight, which is zero outside what is `visible`. `query` is
        its row and its head.
        """
        lanes, softcap = 32, self.cache.attend.softcap
        first = let(read[0] // lanes)
        count = let((read[1] + lanes - 1) // lanes - first)
        low, high = (let(bound.astype("int32")) for bound in visible)
        tops, totals = Register(splat(LOWEST, lanes)), Register(splat(0.0, lanes))

        def hide(part: Value, hidden: float) -> None:
            start = let((part * lanes).astype("int32"))
            with when(tirx.any(start < low, start + lanes > high)):
                slots = tirx.Ramp(start, 1, lanes)
                values = load(scores, at + part * lanes, lanes)
                values = select(slots < splat(high, lanes), values, splat(hidden, lanes))
                values = select(slots < splat(low, lanes), splat(hidden, lanes), values)
                store(scores, at + part * lanes, values)

        with loop(count, start=first) as part:
            here = at + part * lanes
            if softcap:
                capped = tanh(load(scores, here, lanes) * splat(1 / softcap, lanes))
                store(scores, here, capped * splat(softcap, lanes))
            for bias in self._biases(*query, part * lanes, lanes):
                store(scores, here, load(scores, here, lanes) + bias)
            hide(part, LOWEST)
            tops.set(maximum(tops.get(), load(scores, here, lanes)))
        top = let(llvm("float32", "vector.reduce.fmax", tops.get()))
        with loop(count, start=first) as part:
            here = at + part * lanes
            store(scores, here, exp(load(scores, here, lanes) - splat(top, lanes)))
            hide(part, 0.0)
            totals.set(totals.get() + load(scores, here, lanes))
        return top, fold_lanes(totals.get())

    def _biases(self, row: Value, head: Value, slot: Value, lanes: int) -> Iterator[Value]:
        """What is added to a query's scores for the keys from a slot on."""
        slopes, table, reach = self.scoring.slopes, self.scoring.bias, self.cache.attend.bias_reach
        if slopes is None and table is None:
            return
        first = let((self.start + slot - self.cache.position(row)).astype("int32"))
        offsets = let(tirx.Ramp(first, 1, lanes))
        if slopes is not None:
            distances = cast(maximum(offsets, splat(0, lanes, "int32") - offsets), "float32")
            yield distances * splat(read(slopes, [head]) * -1.0, lanes)
        if table is not None and reach is not None:
            biases = aligned_stack(lanes)
            with loop(lanes) as lane:
                column = minimum(maximum(index(first) + lane, -reach), reach) + reach
                store(biases, lane, read(table, [head, column]))
            yield load(biases, 0, lanes)

    def _values(
        self,
        out: Buffer,
        stride: int,
        weights: Buffer,
        pages: tuple[Value, Value],
        visible: tuple[Value, Value],
    ) -> None:
        size = padded_size(self.cache.attend.value_dim)
        width, offset = self._columns_at_once(size), self.cache.values_offset
        with loop(size // width) as part:
            sums = self._zeros(width)
            with loop(pages[1] - pages[0], start=pages[0]) as page:
                values, following = self._keys_at(page) + offset, self._keys_at(page + 1)
                upcoming = let(select(page + 1 < pages[1], following + offset, following))
                # Slots that were never written may hold anything, so they are not even read.
                first = let(maximum(visible[0] - page * PAGE, 0))
                with loop(minimum(visible[1] - page * PAGE, PAGE) - first, start=first) as slot:
                    self._prefetch(upcoming + slot * size + part * width, width)
                    at = page * PAGE + slot
                    factors = [load(weights, query * SEGMENT + at) for query in range(self._count)]
                    self._accumulate(sums, factors, values + slot * size + part * width)
            self._write(sums, out, part * width, stride)

    def _columns_at_once(self, columns: int) -> int:
        """As many as divide `columns` and fit the registers."""
        vectors, most = columns // self.isa.lanes, max(1, self.isa.accumulators // self._count)
        return max(n for n in range(1, most + 1) if vectors % n == 0) * self.isa.lanes

    def _zeros(self, width: int) -> list[list[Register]]:
        zero, columns = splat(0.0, self.isa.lanes), range(width // self.isa.lanes)
        return [[Register(zero) for _ in range(self._count)] for _ in columns]

    def _accumulate(self, sums: list[list[Register]], factors: list[Value], at: Value) -> None:
        lanes = self.isa.lanes
        # Whichever operand there is less of stays in registers.
        cells = [(column, query) for column in range(len(sums)) for query in range(self._count)]
        if len(sums) <= self._count:
            cells.sort(key=lambda cell: cell[1])
        for column, query in cells:
            cached = cast(load(self.cache.pages, at + column * lanes, lanes), "float32")
            cell = sums[column][query]
            cell.set(fma(splat(factors[query], lanes), cached, cell.get()))

    def _write(self, sums: list[list[Register]], out: Buffer, at: Value, stride: int) -> None:
        lanes = self.isa.lanes
        for column, cells in enumerate(sums):
            for query, cell in enumerate(cells):
                store(out, at + query * stride + column * lanes, cell.get())

    def _prefetch(self, at: Value, width: int) -> None:
        """A lone token is being decoded, and its cache comes from memory."""
        if self.tokens == 1:
            for line in range(0, width, 32 if self.cache.dtype == "float16" else 16):
                prefetch(self.cache.pages, at + line)
