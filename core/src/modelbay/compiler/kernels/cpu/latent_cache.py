"""Attention over a latent KV cache, as in MLA.

The values are the leading dimensions of the keys, so only the keys are stored, as floats.
"""

from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let
from modelbay.compiler.kernels.cpu.float_cache import FloatSegment
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    cast,
    fma,
    fold_lanes,
    load,
    loop,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.pages import padded_size
from modelbay.compiler.kernels.cpu.segment import SEGMENT, Span
from modelbay.layers.operations import Attend
from modelbay.target import PAGE


class LatentSegment(FloatSegment):
    @staticmethod
    def page_size(attend: Attend) -> int:
        return PAGE * attend.head_dim

    def add_values(
        self, out: Buffer, stride: int, weights: Buffer, pages: Span, read: Span
    ) -> None:
        """The keys are stored [dimension][slot], so a lane is a slot, and lanes are summed last."""
        size, count, lanes = self.cache.attend.value_dim, self.queries.count, self.isa.lanes
        most = max(1, (self.isa.accumulators + 2) // (count + 1))
        together = max(n for n in range(1, most + 1) if size % n == 0)
        with loop(count) as query:
            store(out, query * stride + padded_size(size) - 16, splat(0.0, 16))
        with loop(size // together) as part:
            sums = self.zeros(together * lanes, "float32")
            with loop(pages[1] - pages[0], start=pages[0]) as page:
                keys = let(self.keys_at(page) + part * together * PAGE)
                low, high = (let(each - page * PAGE) for each in read)
                self._add_page(sums, keys, (weights, page * PAGE), (low, high))
            for dimension, cells in enumerate(sums):
                for query, cell in enumerate(cells):
                    at = query * stride + part * together + dimension
                    store(out, at, fold_lanes(cell.get()))

    def _add_page(
        self, sums: list[list[CpuRegister]], keys: Value, weights: tuple[Buffer, Value], read: Span
    ) -> None:
        lanes, (scores, start) = self.isa.lanes, weights
        first, end = let(tirx.max(read[0], 0) // lanes), tirx.min(read[1], PAGE)
        with loop((end + lanes - 1) // lanes - first, start=first) as vector:
            slot = let(vector * lanes)
            # A slot that was never written may hold a NaN, which no weight of zero would undo.
            past_end = tirx.Ramp((slot - end).astype("int32"), 1, lanes)
            written, values = let(past_end >> splat(31, lanes, "int32")), []
            for dimension in range(len(sums)):
                cached = cast(
                    load(self.cache.pages, keys + dimension * PAGE + slot, lanes), "float32"
                )
                values.append(
                    let(bits(f"float32x{lanes}", bits(f"int32x{lanes}", cached) & written))
                )
            for query in range(self.queries.count):
                weight = let(load(scores, query * SEGMENT + start + slot, lanes))
                for cells, value in zip(sums, values, strict=True):
                    cells[query].set(fma(weight, value, cells[query].get()))
