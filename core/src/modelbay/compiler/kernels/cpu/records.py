"""The matmul micro-kernels: one weight record (32 x 32) times a few rows of activations.

A row's sums are formed in the same order whatever the number of rows, so its result does not depend
on the batch.
"""

import itertools
from collections.abc import Sequence

import attrs
from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let
from modelbay.compiler.kernels.cpu.decode import Decoder, RecordReader
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    cast,
    fenced,
    fma,
    llvm,
    load,
    loop,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import (
    HALF_PAIR_SUMS_WORD,
    PAIR_SUMS_WORD,
    PART_SUM_WORDS,
    SCALE_WORD,
    SUM_WORD,
)
from modelbay.compiler.kernels.forms import Form, centred_steps
from modelbay.compiler.kernels.packed import as_words, choose_by_bits
from modelbay.quantization.formats import FLOAT32, GROUP
from modelbay.quantization.records import PANEL, planes
from modelbay.target import Isa

_STEPS = (0, 4, 1, 5, 2, 6, 3, 7)  # Four inputs a step; both halves of an int4 word come together.
_EACH_BYTE = 0x01010101
_SHUFFLES = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1"}
UNPACKED_WORDS = GROUP * PANEL
"""The size of the largest unpacked record."""
_Sums = dict[tuple[int, int, int], Value]
"""Accumulators, keyed by (row, column, plane)."""


@attrs.frozen(eq=False)
class Tile:
    """The rows that a micro-kernel multiplies together: `count` activation records from `at`, each
    with 32 running sums from `sums_at`."""

    activations: Buffer
    at: Value
    sums: Buffer
    sums_at: Value
    count: int


class FloatRecord:
    """Weights that are floats, or are decoded to floats, times float32 activations."""

    sums_by_block = False

    def __init__(self, isa: Isa, record: RecordReader) -> None:
        self.isa, self.format = isa, record.format
        self.tile_rows = max(1, isa.accumulators * isa.lanes // PANEL)
        self.first_rows = 0
        """Rows that are multiplied during `unpack`, which hides the cost of its stores."""
        if isa.lanes == 8 and isa.machine:
            self.tile_rows = self.first_rows = 2
        self._decoders = {column: Decoder(record, column) for column in range(0, PANEL, isa.lanes)}
        self._unpacked: Buffer = None
        self._is_unpacking = False

    def unpack(self, scratch: Buffer, first: Tile) -> None:
        """Decode the record into the start of `scratch` for reuse, and multiply `first`."""
        self._unpacked, self._is_unpacking = None if self.format == FLOAT32 else scratch, True
        if first.count:
            self.multiply(first, *self.passes(first.count))
        elif self._unpacked is not None:
            with loop(GROUP) as step:
                for column in self._decoders:
                    self._weights(step, column)
        self._is_unpacking = False

    def passes(self, rows: int) -> list[range]:
        return [range(0, PANEL, self.isa.lanes)]

    def multiply(self, tile: Tile, columns: range) -> None:
        lanes = self.isa.lanes
        cells = [(row, column) for column in columns for row in range(tile.count)]
        places = {(row, column): tile.sums_at + row * PANEL + column for row, column in cells}
        sums = {cell: CpuRegister(load(tile.sums, places[cell], lanes)) for cell in cells}
        with loop(GROUP) as step:
            weights = {column: let(self._weights(step, column)) for column in columns}
            for row, column in cells:
                x = splat(load(tile.activations, tile.at + row * GROUP + step), lanes)
                sums[row, column].set(fma(x, weights[column], sums[row, column].get()))
        for cell in cells:
            store(tile.sums, places[cell], sums[cell].get())

    def _weights(self, step: Value, column: int) -> Value:
        if self._unpacked is not None and not self._is_unpacking:
            return load(self._unpacked, step * PANEL + column, self.isa.lanes)
        weights = let(self._decoders[column].weights(step))
        if self._unpacked is not None:
            store(self._unpacked, step * PANEL + column, weights)
        return weights


@attrs.frozen
class _Group:
    """The inputs of a record that share a scale: all 32, a half or a quarter."""

    first: int
    steps: Sequence[int]
    sum_word: int


class IntegerRecord:
    """Integer weights times int8 activations, summed exactly and then scaled.

    Each weight is decoded to a byte that is `offset` above the integer it stands for. The offset,
    zero points and minimums are all corrected for afterwards, from the sum of the activations.
    """

    def __init__(self, isa: Isa, record: RecordReader, form: Form) -> None:
        self.isa, self.record, self.format, self.form = isa, record, record.format, form
        self.tile_rows = {"vpdpbusd": 4, "vpmaddubsw": 2, "sdot": 2, "plain": 1}[isa.dot]
        format, signed = self.format, isa.dot == "sdot"  # The others take unsigned weights.
        self._flipped = signed and format.bits == 8
        self._table = [int(value / (format.table_unit or 1)) for value in format.table]
        if self._table:
            self.offset = 0 if signed else -min(0, *self._table)
            largest = max(self._table) + self.offset
        else:
            self.offset, largest = format.offset - 128 * self._flipped, 2**format.bits - 1
        # vpmaddubsw sums in 16 bits. That holds eight steps of 4-bit weights, fewer of wider ones,
        # and not even one of 8-bit weights, which are therefore split into two planes of 4 bits.
        self.planes, self._narrow_steps = 1, len(_STEPS)
        # More steps fit if the sums of the weights without their offset do. The sums then start at
        # minus the offset's contribution, and may wrap around on the way.
        self._centred = isa.dot == "vpmaddubsw" and centred_steps(format) > 0
        self.sums_by_block = self._centred and format.block > 0
        """Whether `multiply` leaves the block's scale for its caller to apply. The group's integer
        scale is then folded into the widening of the sums, which saves a multiplication."""
        if self._centred:
            self._narrow_steps = centred_steps(format)
        elif isa.dot == "vpmaddubsw" and largest > 127:
            self.planes = 2
        elif isa.dot == "vpmaddubsw":
            self._narrow_steps = next(n for n in (8, 4, 2, 1) if n * 2 * largest * 127 < 2**15)
        self._groups = [
            _Group(0, range(8) if self._centred and self._narrow_steps < 8 else _STEPS, SUM_WORD)
        ]
        if format.group % GROUP:
            parts = PART_SUM_WORDS[form]
            size = len(_STEPS) // len(parts)
            self._groups = [
                _Group(4 * size * n, range(size * n, size * n + size), word)
                for n, word in enumerate(parts)
            ]
        names = ["scales", *["zeros"] * format.zeros, *["minimums"] * format.minimums]
        self._number_rows = list(itertools.product(names, self._groups))
        self.first_rows = 2 if isa.dot == "vpmaddubsw" else 0
        """Rows that are multiplied during `unpack`, which hides the cost of its stores."""
        self._unpacked: Buffer = None
        self._is_unpacking = False

    def unpack(self, scratch: Buffer, first: Tile) -> None:
        """Decode the record into the start of `scratch` for reuse, and multiply `first`."""
        lanes = self.isa.lanes
        for column in range(0, PANEL, lanes):
            for row, (name, group) in enumerate(self._number_rows):
                store(scratch, row * PANEL + column, self._numbers(name, group, column))
        self._unpacked, self._is_unpacking = scratch, True
        if first.count:
            for columns in self.passes(first.count):
                self.multiply(first, columns)
        else:
            for each in itertools.product(_STEPS, range(self.planes), range(0, PANEL, lanes)):
                self._bytes(*each)
        self._is_unpacking = False

    def passes(self, rows: int) -> list[range]:
        """Split the 32 outputs into passes whose accumulators for `rows` rows fit in registers."""
        lanes, each = self.isa.lanes, self.planes + (self._narrow_steps < len(_STEPS))
        size = max(1, self.isa.accumulators * 2 // 3 // (rows * each)) * lanes
        return [range(at, min(at + size, PANEL), lanes) for at in range(0, PANEL, size)]

    def multiply(self, tile: Tile, columns: range) -> None:
        dots: dict[tuple[int, int], Value] = {}
        for group in self._groups:
            # With `sums_by_block` the dots are already scaled, so the groups' can simply be added.
            dots = self._dots(tile, columns, group, dots if self.sums_by_block else {})
            for row in range(0 if self.sums_by_block and group != self._groups[-1] else tile.count):
                self._add_row(tile, row, group, {column: dots[row, column] for column in columns})

    def _add_row(self, tile: Tile, row: int, group: _Group, dots: dict[int, Value]) -> None:
        """Dequantize one row's integer dot products, and add them to its float sums."""
        lanes, record = self.isa.lanes, tile.at + row * self.form.words
        scale, total = (
            splat(bits("float32", load(tile.activations, record + word)), lanes)
            for word in (SCALE_WORD, group.sum_word)
        )
        for column, dot in dots.items():
            at, value = tile.sums_at + row * PANEL + column, cast(dot, "float32")
            if self.sums_by_block:
                store(tile.sums, at, fma(value, scale, load(tile.sums, at, lanes)))
                continue
            if self.format.zeros:
                value = fma(value, scale, total * self._numbers("zeros", group, column))
            elif self.offset and not self._centred:
                value = fma(value, scale, total * splat(self.offset / 8, lanes))
            else:
                value *= scale
            value = fma(value, self._numbers("scales", group, column), load(tile.sums, at, lanes))
            if self.format.minimums:
                value = fma(total, self._numbers("minimums", group, column), value)
            store(tile.sums, at, value)

    def _place(self, step: Value, plane: int, column: int) -> int:
        """The offset of a vector of decoded bytes in the unpacked record, after the scales."""
        return (len(self._number_rows) + step * self.planes + plane) * PANEL + column

    def _dots(
        self, tile: Tile, columns: range, group: _Group, dots: dict[tuple[int, int], Value]
    ) -> dict[tuple[int, int], Value]:
        """Add to `dots` the exact dot products over a group, keyed by (row, column)."""
        steps = group.steps
        for first in range(0, len(steps), self._narrow_steps):
            sums: _Sums = {}
            for row in range(tile.count if self._centred else 0):
                half = HALF_PAIR_SUMS_WORD[self.form] + steps[first] // 4
                own = PAIR_SUMS_WORD if self._narrow_steps == 8 else half
                word = load(tile.activations, tile.at + row * self.form.words + own)
                start = let(bits("int16x16", splat(word, self.isa.lanes)))
                sums |= {(row, column, 0): start for column in columns}
            for step in steps[first : first + self._narrow_steps]:
                self._add_step(tile, columns, step, sums)
            for (row, column, plane), total in sums.items():
                wide, earlier = self._widen(total, plane, group, column), dots.get((row, column))
                dots[row, column] = wide if earlier is None else earlier + wide
            if self.isa.dot == "vpmaddubsw":
                dots = {cell: fenced(dot) for cell, dot in dots.items()}
        return dots

    def _add_step(self, tile: Tile, columns: range, step: int, sums: _Sums) -> None:
        at = tile.at + step
        fours = [
            let(load(tile.activations, at + row * self.form.words)) for row in range(tile.count)
        ]
        for column, plane in itertools.product(columns, range(self.planes)):
            codes = let(self._bytes(step, plane, column))
            totals = [sums.get((row, column, plane)) for row in range(tile.count)]
            for row, total in enumerate(add_products(self.isa, totals, codes, fours)):
                sums[row, column, plane] = total

    def _bytes(self, step: Value, plane: int, column: int) -> Value:
        """A vector with one word per output, which holds its weights for a step's four inputs."""
        if self._unpacked is None:
            return self._decoded(step, plane, column)
        lanes, place = self.isa.lanes, self._place(step, plane, column)
        if not self._is_unpacking:
            return bits(f"uint32x{lanes}", load(self._unpacked, place, lanes))
        codes = let(self._decoded(step, plane, column))
        store(self._unpacked, place, bits(f"float32x{lanes}", codes))
        return codes

    def _decoded(self, step: int, plane: int, column: int) -> Value:
        codes, each = self._codes(step, column), self.record.each
        if self._table:
            table = [value + self.offset for value in self._table]
            table = [value >> 4 * plane & 15 for value in table] if self.planes == 2 else table
            return _look_up(self.isa, table, codes)
        if self.planes == 2:
            return (codes >> each(4) if plane else codes) & each(15 * _EACH_BYTE)
        return codes ^ each(128 * _EACH_BYTE) if self._flipped else codes

    def _codes(self, step: int, column: int) -> Value:
        codes, each = None, self.record.each
        for width, low in planes(self.format):
            words = self.record.code_words(low + step % width, column)
            if shift := step // width * width - low:
                words = words >> each(shift) if shift > 0 else words << each(-shift)
            if width < 8:
                words &= each((2**width - 1 << low) * _EACH_BYTE)
            codes = words if codes is None else codes | words
        return codes

    def _numbers(self, name: str, group: _Group, column: int) -> Value:
        """A group's `scales`, `zeros` or `minimums`, prepared for `_add_row` or `_widen`."""
        lanes = self.isa.lanes
        if self._unpacked is not None:
            return load(
                self._unpacked, self._number_rows.index((name, group)) * PANEL + column, lanes
            )
        if self.sums_by_block:  # The integer scale, in both halves of a word.
            scales = self.record.field(name, self.record.group_of(group.first), column)
            low = bits("uint32x8", cast(scales, "int32")) & self.record.each(0xFFFF)
            return bits("float32x8", low | low << self.record.each(16))
        values = self.record.numbers(name, self.record.group_of(group.first), column)
        # Zeros and minimums multiply the activations' sum word, which is -8 times their sum.
        if name == "zeros":
            return (values - splat(128.0 * self._flipped, lanes)) * splat(1 / 8, lanes)
        if name == "minimums":
            return values * splat(-1 / 8, lanes)
        return self._in_table_units(values)

    def _widen(self, total: Value, plane: int, group: _Group, column: int) -> Value:
        """Add AVX2's pairs of 16-bit sums into 32-bit lanes. Other ISAs sum in 32 bits already."""
        if self.isa.dot != "vpmaddubsw":
            return total
        factors = splat(16**plane, 16, "int16")
        if self.sums_by_block:
            factors = bits("int16x16", self._numbers("scales", group, column))
        return llvm("int32x8", "x86.avx2.pmadd.wd", total, factors)

    def block_scales(self, column: int) -> Value:
        scales = cast(self.record.field("block_scales", 0, column), "float32")
        return self._in_table_units(scales)

    def _in_table_units(self, scales: Value) -> Value:
        if self._table and self.format.table_unit != 1:
            return scales * splat(self.format.table_unit, self.isa.lanes)
        return scales


def _look_up(isa: Isa, table: Sequence[int], codes: Value) -> Value:
    """Replace each byte of the words by its entry in a table of up to 16 bytes."""
    count, words = 4 * isa.lanes, f"uint32x{isa.lanes}"
    numbers = let(bits(f"uint8x{count}", codes))
    if isa.dot == "plain":
        values = [splat(value, count, "uint8") for value in table]
        masks = [splat(mask, count, "uint8") for mask in (1, 2, 4, 8, 0)]
        return bits(words, choose_by_bits(values, lambda bit: numbers & masks[bit] > masks[-1]))
    sixteen = [tirx.const(word, "uint32") for word in as_words([*table, *[0] * 16][:16])]
    repeated = bits(
        f"uint8x{count}", tirx.Shuffle(sixteen * (isa.lanes // 4), list(range(isa.lanes)))
    )
    return bits(words, llvm(f"uint8x{count}", _SHUFFLES[isa.lanes], repeated, numbers))


def add_products(
    isa: Isa, totals: Sequence[Value | None], codes: Value, fours: Sequence[Value]
) -> list[Value]:
    """For each row, add to every lane of its total the dot product of that lane's four weight bytes
    in `codes` with the row's four activation bytes in `fours`. A total of `None` is zero."""
    if isa.dot != "vpmaddubsw":
        return [let(_dot(isa, t, codes, four)) for t, four in zip(totals, fours, strict=True)]
    # All multiplications and then all additions: this order best fills the four vector pipes.
    products = [
        fenced(llvm("int16x16", "x86.avx2.pmadd.ub.sw", *_as_bytes(isa, codes, four)))
        for four in fours
    ]
    return [p if t is None else fenced(t + p) for t, p in zip(totals, products, strict=True)]


def _as_bytes(isa: Isa, codes: Value, four: Value) -> list[Value]:
    return [bits(f"int8x{4 * isa.lanes}", x) for x in (codes, splat(four, isa.lanes))]


def _dot(isa: Isa, total: Value | None, codes: Value, four: Value) -> Value:
    lanes, ints = isa.lanes, f"int32x{isa.lanes}"
    total = splat(0, lanes, "int32") if total is None else total
    if isa.dot == "vpdpbusd":
        return llvm(ints, f"x86.avx512.vpdpbusd.{32 * lanes}", total, *_as_bytes(isa, codes, four))
    if isa.dot == "sdot":
        return llvm(ints, "aarch64.neon.sdot", total, *_as_bytes(isa, codes, four))
    for shift in range(0, 32, 8):
        code = codes >> splat(shift, lanes, "uint32") & splat(255, lanes, "uint32")
        total += bits(ints, code) * splat(four << 24 - shift >> 24, lanes)
    return total
