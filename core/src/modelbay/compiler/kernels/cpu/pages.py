"""The KV cache as the attention kernel sees it, and the writing of new keys and values.

A layer's cache is [page][kv head]: first the keys, transposed to [dimension][slot], then the values
as [slot][dimension]. Both of attention's products are then a scalar times a vector, with no sum
across lanes.
"""

from typing import Self

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, when
from modelbay.compiler.kernels.cpu.formulas import Evaluator, View, copy, read
from modelbay.compiler.kernels.cpu.ir import cast, heap, index, load, store
from modelbay.layers.formula import argument
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import RowField
from modelbay.target import FLOAT16_MAX, PAGE


def padded_size(head_dim: int) -> int:
    return -(-head_dim // 16) * 16


def page_shape(attend: Attend) -> tuple[int, int]:
    return attend.kv_heads, PAGE * (attend.head_dim + padded_size(attend.value_dim))


@attrs.frozen(eq=False)
class Cache:
    """Where each row's sequence lies: by a page table, or without one simply in order."""

    attend: Attend
    pages: Buffer
    dtype: str
    rows: Value
    places: Buffer
    table: Buffer
    table_width: Value
    """No sequence has more pages."""

    @classmethod
    def for_one_step(cls, attend: Attend, rows: Value, places: Buffer, sequences: Value) -> Self:
        """In float32, since it is not kept."""
        longest = index(attend.span or rows)
        sequences = sequences if attend.batched else (rows + longest - 1) // longest
        pages = heap((rows // PAGE + sequences) * attend.kv_heads * page_shape(attend)[1])
        return cls(attend, pages, "float32", rows, places, None, let((longest + PAGE - 1) // PAGE))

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
        return let(maximum(position + 1 - window, 0)), let(minimum(end, position + window))

    def keys_at(self, row: Value, head: Value, page: Value) -> Value:
        """Where a head's keys start in the n-th page of a row's sequence, or else in its last."""
        page = minimum(page, self.table_width - 1)
        if self.table is None:
            number = (row - self.position(row)) // PAGE + self.sequence(row) + page
        else:
            number = index(load(self.table, self.sequence(row) * self.table_width + page))
        return let((number * self.attend.kv_heads + head) * page_shape(self.attend)[1])

    @property
    def values_offset(self) -> int:
        return PAGE * self.attend.head_dim

    def append(self, keys: View, values: View, block: Buffer, row: Value) -> None:
        """Store a row's keys and values, [kv head, size]. Report those too large for float16."""
        position, (_, stride) = let(self.position(row)), page_shape(self.attend)
        start, slot = self.keys_at(row, 0, position // PAGE), let(position % PAGE)
        first_value = start + self.values_offset + slot * padded_size(self.attend.value_dim)
        for source, at, step in ((keys, start + slot, PAGE), (values, first_value, 1)):
            into = View(self.pages, let(at), source.shape, (stride, step))
            copy(source, into, lambda x: cast(x, self.dtype))
        if self.dtype == "float16":
            too_large = tirx.any(_largest(keys) > FLOAT16_MAX, _largest(values) > FLOAT16_MAX)
            with when(too_large), when(self._field(row, RowField.OVERFLOW) < 0):
                store(self.places, row * len(RowField) + RowField.OVERFLOW, load(block, 0))

    @property
    def _span(self) -> Value:
        return index(self.attend.span or self.rows)

    def _field(self, row: Value, field: RowField) -> Value:
        return index(load(self.places, row * len(RowField) + field))


def _largest(values: View) -> Value:
    x = argument(0, values.shape)
    top = x.maximum(-x).max(0).max()
    return let(read(Evaluator([top], {0: values}).value(top), []))
