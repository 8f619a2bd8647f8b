"""The KV cache as the attention kernel sees it, and the writing of new keys and values.

A layer's cache is [page][kv head][2][PAGE * size]: first the keys, transposed to [dimension][slot],
then the values as [slot][dimension]. Both of attention's products are then a scalar times a
vector, with no sum across lanes.
"""

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum
from modelbay.compiler.kernels.cpu.ir import cast, fma, index, load, loop, splat, store
from modelbay.layers.operations import Attend
from modelbay.target import PAGE

FLOAT16_MAX = 65504.0


def padded_size(head_dim: int) -> int:
    return -(-head_dim // 16) * 16


def page_shape(attend: Attend) -> tuple[int, int, int]:
    return attend.kv_heads, 2, PAGE * padded_size(attend.head_dim)


@attrs.frozen(eq=False)
class Cache:
    """Where each row's sequence lies: by a page table, or for a `span` simply in order."""

    attend: Attend
    pages: Buffer
    dtype: str
    rows: Buffer = None
    table: Buffer = None
    table_width: Value = None

    def position(self, row: Value) -> Value:
        return row % self.attend.span if self.attend.span else index(load(self.rows, row * 2))

    def sequence(self, row: Value) -> Value:
        return row // self.attend.span if self.attend.span else index(load(self.rows, row * 2 + 1))

    def visible(self, row: Value) -> tuple[Value, Value]:
        """The range of positions that a row attends to."""
        if self.attend.span:
            return index(0), index(self.attend.span)
        end, window = let(self.position(row) + 1), self.attend.window
        return let(maximum(end - window, 0)) if window else index(0), end

    def keys_at(self, sequence: Value, head: Value, page: Value) -> Value:
        """Where a head's keys start in a sequence's n-th page. Past the last it gives the last."""
        entry = sequence * self.table_width + minimum(page, self.table_width - 1)
        number = entry if self.attend.span else index(load(self.table, entry))
        return let((number * self.attend.kv_heads + head) * 2 * self.values_offset)

    @property
    def values_offset(self) -> int:
        return PAGE * padded_size(self.attend.head_dim)

    def append(self, qkv: Buffer, angles: Buffer, queries: Buffer, row: Value) -> None:
        """Store a row's rotated keys and its values, and its rotated, scaled queries."""
        shape, size = self.attend, self.attend.head_dim
        start = row * (shape.heads + 2 * shape.kv_heads) * size
        with loop(shape.heads) as head:
            for at, lanes, values in self._rotated(qkv, start + head * size, angles, row):
                scaled = values * splat(shape.scale, lanes)
                store(queries, (row * shape.heads + head) * size + at, scaled)
        position = let(self.position(row))
        with loop(shape.kv_heads) as head:
            keys, slot = self.keys_at(self.sequence(row), head, position // PAGE), position % PAGE
            source = start + (shape.heads + head) * size
            for at, lanes, values in self._rotated(qkv, source, angles, row):
                store(self.pages, keys + at * PAGE + slot, self._stored(values, lanes), stride=PAGE)
            values = self._stored(load(qkv, source + shape.kv_heads * size, size), size)
            store(self.pages, keys + self.values_offset + slot * padded_size(size), values)

    def _rotated(
        self, qkv: Buffer, at: Value, angles: Buffer, row: Value
    ) -> list[tuple[int, int, Value]]:
        """One head after rope, in parts: (first dimension, how many, their values).

        Interleaved pairs come out half-split. Queries and keys agree, so no score changes.
        """
        rotated, half = self.attend.rotated, self.attend.rotated // 2
        parts = []
        if rotated:
            stride, partner = (2, 1) if self.attend.interleaved else (1, half)
            x, y = (let(load(qkv, at + offset, half, stride)) for offset in (0, partner))
            cos, sin = (let(load(angles, row * rotated + offset, half)) for offset in (0, half))
            turned = fma(x, cos, y * sin * splat(-1.0, half)), fma(y, cos, x * sin)
            parts += [(0, half, turned[0]), (half, half, turned[1])]
        if rest := self.attend.head_dim - rotated:
            parts.append((rotated, rest, load(qkv, at + rotated, rest)))
        return parts

    def _stored(self, values: Value, lanes: int) -> Value:
        if self.dtype == "float16":
            values = minimum(maximum(values, splat(-FLOAT16_MAX, lanes)), splat(FLOAT16_MAX, lanes))
        return let(cast(values, self.dtype))
