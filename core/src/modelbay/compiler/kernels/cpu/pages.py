"""Addressing the KV cache in the CPU's attention kernel. A layer's cache is [page][kv head]."""

from typing import Self

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, when
from modelbay.compiler.kernels.cpu.ir import heap, index, load, store
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import RowField
from modelbay.target import PAGE


def padded_size(head_dim: int) -> int:
    return -(-head_dim // 16) * 16


@attrs.frozen(eq=False)
class CpuPageTable:
    """Maps a row to its sequence, its position and its pages of the KV cache.

    Without a `table`, the sequences' pages simply follow one another.
    """

    attend: Attend
    pages: Buffer
    dtype: str
    page_size: int
    """The elements of one KV head in one page."""
    rows: Value
    places: Buffer
    """The step's table of `RowField`s."""
    table: Buffer
    table_width: Value
    """The most pages that any sequence has."""

    @classmethod
    def for_one_step(
        cls, attend: Attend, dtype: str, size: int, rows: Value, places: Buffer, sequences: Value
    ) -> Self:
        """Allocate temporary pages, for attention that keeps no KV cache between steps."""
        longest, word = index(attend.span or rows), "int32" if dtype == "int8" else dtype
        sequences = sequences if attend.batched else (rows + longest - 1) // longest
        pages = heap((rows // PAGE + sequences) * attend.kv_heads * size, word)
        return cls(
            attend, pages, dtype, size, rows, places, None, let((longest + PAGE - 1) // PAGE)
        )

    def position(self, row: Value) -> Value:
        return self._field(row, RowField.INDEX) if self.attend.batched else row % self._span

    def sequence(self, row: Value) -> Value:
        return self._field(row, RowField.CHUNK) if self.attend.batched else row // self._span

    def visible(self, row: Value) -> tuple[Value, Value]:
        """The range of positions that a row attends to."""
        position, window = let(self.position(row)), self.attend.window
        if not self.attend.batched:
            end = minimum(self._span, self.rows - row + position)
        else:
            end = self._field(row, RowField.SPAN_END) if self.attend.both_ways else position + 1
        if not window:
            return index(0), let(end)
        end = minimum(end, position + window) if self.attend.cache is None else end
        return let(maximum(position + 1 - window, 0)), let(end)

    def keys_at(self, row: Value, head: Value, page: Value) -> Value:
        """The offset of a head's keys in a page of a row's sequence. `page` is clamped."""
        page = minimum(page, self.table_width - 1)
        if self.table is None:
            number = (row - self.position(row)) // PAGE + self.sequence(row) + page
        else:
            number = index(load(self.table, self.sequence(row) * self.table_width + page))
        return let((number * self.attend.kv_heads + head) * self.page_size)

    def report_overflow(self, row: Value, block: Buffer) -> None:
        """Record that this block's keys or values exceed float16, unless an earlier block has."""
        with when(self._field(row, RowField.OVERFLOW) < 0):
            store(self.places, row * len(RowField) + RowField.OVERFLOW, load(block, 0))

    @property
    def _span(self) -> Value:
        return index(self.attend.span or self.rows)

    def _field(self, row: Value, field: RowField) -> Value:
        return index(load(self.places, row * len(RowField) + field))
