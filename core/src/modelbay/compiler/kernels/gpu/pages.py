"""The KV cache as the attention kernel sees it, and the writing of new keys and values.

A layer's cache is [page][kv head], in words that are one float32 or two float16. The keys come
first, as [four words][slot][4], then the values as [slot][word]. So neighbouring threads read
neighbouring memory, both where each has a slot and where each has a word.
"""

import functools
from collections.abc import Sequence

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    bits,
    let,
    maximum,
    minimum,
    select,
    when,
)
from modelbay.compiler.kernels.gpu.formulas import Evaluator
from modelbay.compiler.kernels.gpu.halves import pack_halves, unpack_halves
from modelbay.compiler.kernels.gpu.ir import both, ceil_div, integer, real, store
from modelbay.compiler.kernels.gpu.rowwise import Fused
from modelbay.layers.formula import Formula
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import RowField
from modelbay.target import FLOAT16_MAX, PAGE, Gpu

PAGE_DTYPE = "uint32"


def _in_a_word(dtype: str) -> int:
    return 2 if dtype == "float16" else 1


def _words(size: int, dtype: str) -> int:
    return ceil_div(size, 4 * _in_a_word(dtype)) * 4


def page_shape(attend: Attend, dtype: str) -> tuple[int, int]:
    return attend.kv_heads, PAGE * (
        _words(attend.head_dim, dtype) + _words(attend.value_dim, dtype)
    )


@attrs.frozen(eq=False)
class Cache:
    """Where each row's sequence lies: by a page table, or without one simply in order."""

    gpu: Gpu
    attend: Attend
    pages: Buffer
    dtype: str
    rows: Value
    places: Buffer
    table: Buffer
    table_width: Value
    """No sequence has more pages."""

    @property
    def key_words(self) -> int:
        """Of one head at one position."""
        return _words(self.attend.head_dim, self.dtype)

    @property
    def value_words(self) -> int:
        return _words(self.attend.value_dim, self.dtype)

    @property
    def in_a_word(self) -> int:
        return _in_a_word(self.dtype)

    @property
    def size(self) -> int:
        """A query's dimensions, padded with zeros."""
        return self.key_words * self.in_a_word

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
            return integer(0), let(end)
        return let(maximum(position + 1 - window, 0)), let(minimum(end, position + window))

    def keys_at(self, row: Value, head: Value, page: Value) -> Value:
        """Where a head's keys start in the n-th page of a row's sequence. Its values follow."""
        if self.table is None:
            number = (row - self.position(row)) // PAGE + self.sequence(row) + page
        else:
            number = self.table[self.sequence(row) * self.table_width + page]
        return let((number * self.attend.kv_heads + head) * page_shape(self.attend, self.dtype)[1])

    def unpack(self, word: Value) -> list[Value]:
        return unpack_halves(self.gpu, word) if self.in_a_word == 2 else [bits("float32", word)]

    def append(
        self, fused: Fused, operands: Sequence[Formula], queries: Buffer, block: Buffer
    ) -> None:
        """Run the prologue: keep the rows' scaled queries, and store their keys and values."""
        q, *others = operands
        roots = [q * self.attend.scale, *others]
        words = [self.key_words, self.key_words, self.value_words]
        counts = [x.shape[0] * each for x, each in zip(roots, words, strict=False)]
        with fused.for_values(roots, sum(counts)) as (row, number, evaluator):
            for which, x in enumerate(roots):
                own = let(number - sum(counts[:which]))
                with when(both(own >= 0, own < counts[which])):
                    head, word = let(own // words[which]), let(own % words[which])
                    values = self._in_word(evaluator, x, head, word)
                    if which == 0:
                        for n, value in enumerate(values):
                            store(queries, (row * counts[0] + own) * self.in_a_word + n, value)
                    else:
                        self._store(row, head, word, values, block, is_key=which == 1)

    def _in_word(self, evaluator: Evaluator, x: Formula, head: Value, word: Value) -> list[Value]:
        size = x.shape[1]
        dims = [let(word * self.in_a_word + n) for n in range(self.in_a_word)]
        return [
            let(select(dim < size, evaluator.at(x, head * size + minimum(dim, size - 1)), real(0)))
            for dim in dims
        ]

    def _store(
        self, row: Value, head: Value, word: Value, values: list[Value], block: Buffer, is_key: bool
    ) -> None:
        position = let(self.position(row))
        start, slot = self.keys_at(row, head, position // PAGE), position % PAGE
        key = (word // 4 * PAGE + slot) * 4 + word % 4
        value = PAGE * self.key_words + slot * self.value_words + word
        packed = pack_halves(*values) if len(values) == 2 else bits("uint32", values[0])
        store(self.pages, start + (key if is_key else value), packed)
        if self.dtype == "float16":
            largest = functools.reduce(maximum, (maximum(x, real(0) - x) for x in values))
            with when(both(largest > real(FLOAT16_MAX), self._field(row, RowField.OVERFLOW) < 0)):
                store(self.places, row * len(RowField) + int(RowField.OVERFLOW), block[0])

    @property
    def _span(self) -> Value:
        return integer(self.attend.span or self.rows)

    def _field(self, row: Value, field: RowField) -> Value:
        return self.places[row * len(RowField) + int(field)]
