"""The KV cache as the attention kernel sees it, and the writing of new keys and values.

A layer's cache is [page][kv head][2][PAGE * words], where a word is one float32 or two float16.
Keys lie as [four words][slot][4] and values as [slot][word]. So neighbouring threads read
neighbouring memory, both where each has a slot and where each has a word.
"""

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    bits,
    branch,
    let,
    maximum,
    minimum,
    select,
    when,
)
from modelbay.compiler.kernels.gpu.halves import pack_halves, unpack_halves
from modelbay.compiler.kernels.gpu.ir import (
    Register,
    both,
    ceil_div,
    for_each,
    integer,
    real,
    store,
)
from modelbay.layers.operations import Attend
from modelbay.target import PAGE, Gpu

PAGE_DTYPE = "uint32"


def _in_a_word(dtype: str) -> int:
    return 2 if dtype == "float16" else 1


def page_shape(attend: Attend, dtype: str) -> tuple[int, int, int]:
    return attend.kv_heads, 2, PAGE * ceil_div(attend.head_dim, 4 * _in_a_word(dtype)) * 4


@attrs.frozen(eq=False)
class Cache:
    """Where each row's sequence lies: by a page table, or for a `span` simply in order."""

    gpu: Gpu
    attend: Attend
    pages: Buffer
    dtype: str
    places: Buffer
    table: Buffer
    table_width: Value

    @property
    def words(self) -> int:
        """Of one head at one position."""
        return page_shape(self.attend, self.dtype)[2] // PAGE

    @property
    def in_a_word(self) -> int:
        return _in_a_word(self.dtype)

    @property
    def size(self) -> int:
        """A head's dimensions, padded with zeros."""
        return self.words * self.in_a_word

    def position(self, row: Value) -> Value:
        return row % self.attend.span if self.attend.span else self.places[row * 2]

    def sequence(self, row: Value) -> Value:
        return row // self.attend.span if self.attend.span else self.places[row * 2 + 1]

    def visible(self, position: Value) -> tuple[Value, Value]:
        """The range of positions that one attends to."""
        if self.attend.span:
            return integer(0), integer(self.attend.span)
        end, window = let(position + 1), self.attend.window
        return let(maximum(end - window, 0)) if window else integer(0), end

    def keys_at(self, sequence: Value, head: Value, page: Value) -> Value:
        """Where a head's keys start in a sequence's n-th page. Its values follow them."""
        entry = sequence * self.table_width + page
        number = entry if self.attend.span else self.table[entry]
        return let((number * self.attend.kv_heads + head) * (2 * PAGE * self.words))

    def unpack(self, word: Value) -> list[Value]:
        return unpack_halves(self.gpu, word) if self.in_a_word == 2 else [bits("float32", word)]

    def append(self, qkv: Buffer, angles: Buffer, queries: Buffer, rows: Value) -> None:
        """Store the rows' rotated keys and their values, and their rotated, scaled queries."""
        heads, kv_heads = self.attend.heads, self.attend.kv_heads
        with for_each(rows, heads + 2 * kv_heads, self.words) as (row, head, word):
            dims = [let(word * self.in_a_word + n) for n in range(self.in_a_word)]
            values = [self._rotated(qkv, angles, row, head, dim) for dim in dims]

            def keep_query() -> None:
                for dim, value in zip(dims, values, strict=True):
                    at = (row * heads + head) * self.size + dim
                    store(queries, at, value * real(self.attend.scale))

            def keep_in_page() -> None:
                position, kv_head = let(self.position(row)), (head - heads) % kv_heads
                keys = self.keys_at(self.sequence(row), kv_head, position // PAGE)
                key = (word // 4 * PAGE + position % PAGE) * 4 + word % 4
                value = (PAGE + position % PAGE) * self.words + word
                packed = pack_halves(*values) if len(values) == 2 else bits("uint32", values[0])
                store(self.pages, keys + select(head < heads + kv_heads, key, value), packed)

            branch(head < heads, keep_query, keep_in_page)

    def _rotated(self, qkv: Buffer, angles: Buffer, row: Value, head: Value, dim: Value) -> Value:
        attend, size, half = self.attend, self.attend.head_dim, self.attend.rotated // 2
        start = let((row * (attend.heads + 2 * attend.kv_heads) + head) * size)
        value = Register(select(dim < size, qkv[start + minimum(dim, size - 1)], real(0)))
        if attend.rotated:
            with when(both(dim < attend.rotated, head < attend.heads + attend.kv_heads)):
                pair, second = (
                    (dim // 2, dim % 2) if attend.interleaved else (dim % half, dim // half)
                )
                sign, at = let(second * 2 - 1), let(row * attend.rotated + pair)
                partner = qkv[start + dim - sign * (1 if attend.interleaved else half)]
                value.set(value.get() * angles[at] + partner * angles[at + half] * real(sign))
        return let(value.get())
