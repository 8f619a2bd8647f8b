"""The layout of the KV cache on a GPU: addressing it, and appending keys and values.

A layer's cache is [page][kv head], in words that are one float32 or two float16. The keys come
first, then the values. Both are laid out so that a warp's reads are coalesced:

                         keys                                  values
    without tensor cores [four words][slot][4 words]           [slot][word]
    with tensor cores    [8 slots][32 dims][slot][32 dims]     [32 slots][dim][32 slots]

The innermost 32 slots of the values are in the order of `slot_of`.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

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
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.formulas import GpuEvaluator
from modelbay.compiler.kernels.gpu.halves import pack_halves, unpack_halves
from modelbay.compiler.kernels.gpu.ir import (
    GpuRegister,
    both,
    ceil_div,
    either,
    integer,
    loop,
    real,
    store,
)
from modelbay.compiler.kernels.gpu.ir import word as as_word
from modelbay.compiler.kernels.gpu.rowwise import GpuFusedProgram
from modelbay.layers.formula import Formula
from modelbay.layers.operations import Attend
from modelbay.manifest.inputs import RowField
from modelbay.target import FLOAT16_MAX, PAGE, Gpu
from modelbay.target.gpu import TENSOR_CORES

PAGE_DTYPE = "uint32"
STRIP = 32
"""Slots that the tensor cores take at a time."""
_LARGEST_HEAD = 256  # Beyond it, a warp's sums do not fit its registers.


def slot_of(part: Value, word: int) -> Value:
    """The first of the two slots of a strip that one word of values holds.

    A dimension's values in a strip are four parts of four words each.
    """
    return word * 8 + part * 2


@attrs.frozen
class PageLayout:
    """Where keys and values lie within a page."""

    attend: Attend
    in_a_word: int
    """Elements per word: 2 for float16, and 1 for float32."""
    for_tensor_cores: bool

    @classmethod
    def of(cls, gpu: Gpu, attend: Attend, dtype: str) -> "PageLayout":
        halves, fits = dtype == "float16", max(attend.head_dim, attend.value_dim) <= _LARGEST_HEAD
        fits = fits and not attend.values_in_keys  # Tensor cores read the two in different orders.
        return cls(attend, 2 if halves else 1, halves and fits and gpu.has(TENSOR_CORES))

    @property
    def key_words(self) -> int:
        """The padded size of one head's key, in words."""
        unit = 16 if self.for_tensor_cores else 4
        return ceil_div(self.attend.head_dim, unit * self.in_a_word) * unit

    @property
    def value_words(self) -> int:
        return ceil_div(self.attend.value_dim, 4 * self.in_a_word) * 4

    @property
    def shape(self) -> tuple[int, int]:
        own_values = 0 if self.attend.values_in_keys else self.value_words
        return self.attend.kv_heads, PAGE * (self.key_words + own_values)

    def value_at(self, slot: Value, word: Value) -> Value:
        """The offset of a word of values in a head's page. Not for the tensor cores' layout."""
        if self.attend.values_in_keys:
            return (word // 4 * PAGE + slot) * 4 + word % 4
        return PAGE * self.key_words + slot * self.value_words + word

    def store_key(
        self, pages: Buffer, start: Value, slot: Value, word: Value, packed: Value
    ) -> None:
        at = (word // 4 * PAGE + slot) * 4 + word % 4
        if self.for_tensor_cores:
            at = slot // 8 * 8 * self.key_words + (word // 16 * 8 + slot % 8) * 16 + word % 16
        store(pages, start + at, packed)

    def store_value(
        self, pages: Buffer, start: Value, slot: Value, word: Value, packed: Value
    ) -> None:
        if not self.for_tensor_cores:
            store(pages, start + self.value_at(slot, word), packed)
            return
        start = let(start + PAGE * self.key_words)
        at = (
            (slot // STRIP * self.value_words + word) * STRIP
            + slot % 8 // 2 * 4
            + slot % STRIP // 8
        )
        for offset, half in ((0, packed), (STRIP // 2, packed >> as_word(16))):
            ptx.store_half(pages, let(start + at + offset), slot % 2, half)


@attrs.frozen(eq=False)
class GpuPageTable:
    """Maps a row to its sequence, its position and its pages of the KV cache.

    Without a `table`, the sequences' pages simply follow one another.
    """

    gpu: Gpu
    attend: Attend
    pages: Buffer
    layout: PageLayout
    rows: Value
    places: Buffer
    """The step's table of `RowField`s."""
    table: Buffer
    table_width: Value
    """The most pages that any sequence has."""

    @property
    def key_words(self) -> int:
        return self.layout.key_words

    @property
    def value_words(self) -> int:
        return self.layout.value_words

    @property
    def in_a_word(self) -> int:
        return self.layout.in_a_word

    @property
    def size(self) -> int:
        """The head dimension of a query, with its zero padding."""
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
        end = minimum(end, position + window) if self.attend.cache is None else end
        return let(maximum(position + 1 - window, 0)), let(end)

    @contextlib.contextmanager
    def if_tile_begins(self, row: Value, size: int) -> Iterator[Value]:
        """Guard on `row` being the first of a tile, and yield the most rows that the tile may have.

        A tile begins at a chunk's first row, and at each position that is a multiple of `size`.
        """
        offset, other = let(self.position(row) % size), self.sequence(maximum(row - 1, 0))
        with when(either(offset == 0, row == 0, other != self.sequence(row))):
            yield let(minimum(size - offset, self.rows - row))

    def rows_of_sequence(self, row: Value, most: Value) -> Value:
        """How many of the `most` rows from `row` on belong to the same sequence as `row`."""
        count = GpuRegister(integer(0))
        with loop(most) as n:
            count.add(select(self.sequence(row + n) == self.sequence(row), integer(1), integer(0)))
        return let(count.get())

    def keys_at(self, row: Value, head: Value, page: Value) -> Value:
        """Where a head's keys start in the n-th page of a row's sequence. Its values follow."""
        if self.table is None:
            number = (row - self.position(row)) // PAGE + self.sequence(row) + page
        else:
            number = self.table[self.sequence(row) * self.table_width + page]
        return let((number * self.attend.kv_heads + head) * self.layout.shape[1])

    def unpack(self, word: Value) -> list[Value]:
        return unpack_halves(self.gpu, word) if self.in_a_word == 2 else [bits("float32", word)]

    def append(
        self, fused: GpuFusedProgram, operands: Sequence[Formula], queries: Buffer, block: Buffer
    ) -> None:
        """Run the prologue: save the rows' scaled queries, and append their keys and values."""
        q, *others = operands
        roots = [q * self.attend.scale, *others[: 1 if self.attend.values_in_keys else 2]]
        words = [self.key_words, self.key_words, self.value_words]
        counts = [x.shape[0] * each for x, each in zip(roots, words, strict=False)]
        with (
            fused.for_values(roots, sum(counts)) as (row, elements, evaluator),
            elements.each() as (_, number),
        ):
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

    def _in_word(
        self, evaluator: GpuEvaluator, x: Formula, head: Value, word: Value
    ) -> list[Value]:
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
        packed = pack_halves(*values) if len(values) == 2 else bits("uint32", values[0])
        write = self.layout.store_key if is_key else self.layout.store_value
        write(self.pages, start, let(slot), word, let(packed))
        if self.in_a_word == 2:
            largest = functools.reduce(maximum, (maximum(x, real(0) - x) for x in values))
            with when(both(largest > real(FLOAT16_MAX), self._field(row, RowField.OVERFLOW) < 0)):
                store(self.places, row * len(RowField) + int(RowField.OVERFLOW), block[0])

    @property
    def _span(self) -> Value:
        return integer(self.attend.span or self.rows)

    def _field(self, row: Value, field: RowField) -> Value:
        return self.places[row * len(RowField) + int(field)]
