"""Attention over a float16 or float32 KV cache.

A head's page holds first the keys, transposed to [dimension][slot], then the values as
[slot][dimension]. Both products are then a scalar times a vector, with no sum across lanes.
"""

from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, select, when
from modelbay.compiler.kernels.cpu.formulas import CpuEvaluator, View, copy, read
from modelbay.compiler.kernels.cpu.functions import exp
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    cast,
    fma,
    fold_lanes,
    load,
    loop,
    prefetch,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.pages import CpuPageTable, padded_size
from modelbay.compiler.kernels.cpu.segment import RUN, SEGMENT, ScoreRow, Segment, Span
from modelbay.layers.formula import argument
from modelbay.layers.operations import Attend
from modelbay.target import FLOAT16_MAX, PAGE


class FloatSegment(Segment):
    @staticmethod
    def page_size(attend: Attend) -> int:
        return PAGE * (attend.head_dim + padded_size(attend.value_dim))

    @staticmethod
    def query_size(attend: Attend) -> int:
        return attend.head_dim

    @staticmethod
    def keep_queries(attend: Attend, queries: View, into: Buffer, at: Value) -> None:
        copy(queries, View.dense(into, at, queries.shape))

    @staticmethod
    def append(cache: CpuPageTable, keys: View, values: View, block: Buffer, row: Value) -> None:
        position, attend = let(cache.position(row)), cache.attend
        start, slot = cache.keys_at(row, 0, position // PAGE), let(position % PAGE)
        first_value = start + PAGE * attend.head_dim + slot * padded_size(attend.value_dim)
        parts = [(keys, start + slot, PAGE), (values, first_value, 1)]
        for source, at, step in parts[: 1 if attend.values_in_keys else 2]:
            into = View(cache.pages, let(at), source.shape, (cache.page_size, step))
            copy(source, into, lambda x: cast(x, cache.dtype))
        if cache.dtype == "float16":
            with when(tirx.any(_max_abs(keys) > FLOAT16_MAX, _max_abs(values) > FLOAT16_MAX)):
                cache.report_overflow(row, block)

    def score(self, scores: Buffer, pages: Span, end: Value) -> None:
        size = self.cache.attend.head_dim
        queries, first_keys = self.query_starts(size), self.keys_at(pages[0])
        with loop(size) as step:
            self._prefetch(first_keys + step * PAGE, PAGE)
        with loop(pages[1] - pages[0], start=pages[0]) as page:
            keys, width = self.keys_at(page), self.columns_at_once(PAGE)
            first_values = first_keys + PAGE * size
            upcoming = let(select(page + 1 < pages[1], self.keys_at(page + 1), first_values))
            with loop((minimum(end - page * PAGE, PAGE) + width - 1) // width) as part:
                sums = self.zeros(width, "float32")
                with loop(size) as step:
                    self._prefetch(upcoming + (part * size + step) * width, width)
                    factors = [load(self.queries.buffer, query + step) for query in queries]
                    self._accumulate(sums, factors, keys + step * PAGE + part * width)
                self._write(sums, scores, page * PAGE + part * width, SEGMENT)

    def weigh(self, runs: ScoreRow, top: Value) -> Value:
        totals = CpuRegister(splat(0.0, RUN))
        with runs.each() as slot:
            runs.put(slot, exp(runs.get(slot) - splat(top, RUN)))
        runs.mask(0.0)
        with runs.each() as slot:
            totals.set(totals.get() + runs.get(slot))
        return fold_lanes(totals.get())

    def add_values(
        self, out: Buffer, stride: int, weights: Buffer, pages: Span, read: Span
    ) -> None:
        size, count = padded_size(self.cache.attend.value_dim), self.queries.count
        width, offset = self.columns_at_once(size), PAGE * self.cache.attend.head_dim
        with loop(size // width) as part:
            sums = self.zeros(width, "float32")
            with loop(pages[1] - pages[0], start=pages[0]) as page:
                values, following = self.keys_at(page) + offset, self.keys_at(page + 1)
                upcoming = let(select(page + 1 < pages[1], following + offset, following))
                # Slots that were never written may hold anything, so they are not even read.
                first = let(maximum(read[0] - page * PAGE, 0))
                with loop(minimum(read[1] - page * PAGE, PAGE) - first, start=first) as slot:
                    self._prefetch(upcoming + slot * size + part * width, width)
                    at = page * PAGE + slot
                    factors = [load(weights, query * SEGMENT + at) for query in range(count)]
                    self._accumulate(sums, factors, values + slot * size + part * width)
            self._write(sums, out, part * width, stride)

    def _accumulate(self, sums: list[list[CpuRegister]], factors: list[Value], at: Value) -> None:
        lanes, count = self.isa.lanes, self.queries.count
        # Order the loop so that the smaller operand stays in registers.
        cells = [(column, query) for column in range(len(sums)) for query in range(count)]
        if len(sums) <= count:
            cells.sort(key=lambda cell: cell[1])
        for column, query in cells:
            cached = cast(load(self.cache.pages, at + column * lanes, lanes), "float32")
            cell = sums[column][query]
            cell.set(fma(splat(factors[query], lanes), cached, cell.get()))

    def _write(self, sums: list[list[CpuRegister]], out: Buffer, at: Value, stride: int) -> None:
        lanes = self.isa.lanes
        for column, cells in enumerate(sums):
            for query, cell in enumerate(cells):
                store(out, at + query * stride + column * lanes, cell.get())

    def _prefetch(self, at: Value, width: int) -> None:
        if self.queries.decoding:
            for line in range(0, width, 32 if self.cache.dtype == "float16" else 16):
                prefetch(self.cache.pages, at + line)


def _max_abs(values: View) -> Value:
    x = argument(0, values.shape)
    top = x.maximum(-x).max(0).max()
    return let(read(CpuEvaluator([top], {0: values}).value(top), []))
