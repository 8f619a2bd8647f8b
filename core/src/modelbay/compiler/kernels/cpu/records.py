"""The inner step of a matrix product: one weight record times a few rows of activations.

A row's sums are formed in the same order however many rows go with it, so its result does not
depend on the batch.
"""

import itertools

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let
from modelbay.compiler.kernels.cpu.decode import Decoder
from modelbay.compiler.kernels.cpu.ir import Register, cast, fma, llvm, load, loop, splat, store
from modelbay.compiler.kernels.cpu.rows import SCALE_WORD, SUM_WORD
from modelbay.compiler.kernels.forms import Form
from modelbay.quantization.formats import GROUP, Format
from modelbay.quantization.panels import PANEL, field_word
from modelbay.target import Isa

_STEPS = (0, 4, 1, 5, 2, 6, 3, 7)  # Four inputs a step; both halves of an int4 word come together.
UNPACKED_WORDS = GROUP * PANEL
"""The most room that an unpacked record takes."""


@attrs.frozen(eq=False)
class Tile:
    """`count` activation records from `at`, and where their 32 sums each are kept."""

    activations: Buffer
    at: Value
    sums: Buffer
    sums_at: Value
    count: int


class FloatRecord:
    """Weights that are floats, or are decoded to floats, times float32 activations."""

    def __init__(self, isa: Isa, format: Format, matrix: Buffer, at: Value) -> None:
        self.isa, self.format = isa, format
        self.tile_rows = max(1, isa.accumulators * isa.lanes // PANEL)
        columns = range(0, PANEL, isa.lanes)
        self._decoders = {
            column: Decoder(format, matrix, at, column, isa.lanes) for column in columns
        }
        self._unpacked: Buffer = None

    def unpack(self, scratch: Buffer) -> None:
        """Decode the record once, for many rows to use, into the start of `scratch`."""
        if self.format is not Format.FLOAT32:
            with loop(GROUP) as step:
                for column in range(0, PANEL, self.isa.lanes):
                    store(scratch, step * PANEL + column, self._weights(step, column))
            self._unpacked = scratch

    def passes(self, rows: int) -> list[range]:
        return [range(0, PANEL, self.isa.lanes)]

    def multiply(self, tile: Tile, columns: range) -> None:
        lanes = self.isa.lanes
        cells = [(row, column) for column in columns for row in range(tile.count)]
        places = {(row, column): tile.sums_at + row * PANEL + column for row, column in cells}
        sums = {cell: Register(load(tile.sums, places[cell], lanes)) for cell in cells}
        with loop(GROUP) as step:
            for row, column in cells:
                x = splat(load(tile.activations, tile.at + row * GROUP + step), lanes)
                weights = self._weights(step, column)
                sums[row, column].set(fma(x, weights, sums[row, column].get()))
        for cell in cells:
            store(tile.sums, places[cell], sums[cell].get())

    def _weights(self, step: Value, column: int) -> Value:
        if self._unpacked is not None:
            return load(self._unpacked, step * PANEL + column, self.isa.lanes)
        return self._decoders[column].weights(step)


class IntegerRecord:
    """int4 or int8 weights times int8 activations, summed exactly and then scaled."""

    def __init__(self, isa: Isa, format: Format, matrix: Buffer, at: Value) -> None:
        self.isa, self.format, self.matrix, self.at = isa, format, matrix, at
        # vpmaddubsw sums in 16 bits, which holds only 4-bit weights: 8-bit ones go in two halves.
        self.planes = 2 if isa.dot == "vpmaddubsw" and format is Format.INT8 else 1
        self.tile_rows = {"vpdpbusd": 4, "vpmaddubsw": 2, "sdot": 2, "plain": 1}[isa.dot]
        self._unpacked: Buffer = None

    def unpack(self, scratch: Buffer) -> None:
        """Decode the record once, for many rows to use, into the start of `scratch`."""
        lanes = self.isa.lanes
        for column in range(0, PANEL, lanes):
            store(scratch, column, self._scales(column))
            for step, plane in itertools.product(_STEPS, range(self.planes)):
                codes = bits(f"float32x{lanes}", self._codes(step, plane, column))
                store(scratch, self._place(step, plane, column), codes)
        self._unpacked = scratch

    def passes(self, rows: int) -> list[range]:
        """The outputs, in parts whose sums for so many rows fit the registers."""
        lanes = self.isa.lanes
        size = max(1, self.isa.accumulators * 2 // 3 // (rows * self.planes)) * lanes
        return [range(at, min(at + size, PANEL), lanes) for at in range(0, PANEL, size)]

    def multiply(self, tile: Tile, columns: range) -> None:
        lanes, dots = self.isa.lanes, self._dots(tile, columns)
        for row in range(tile.count):
            record = tile.at + row * Form.INT8_RECORDS.words
            scale, offset = (
                splat(bits("float32", load(tile.activations, record + word)), lanes)
                for word in (SCALE_WORD, SUM_WORD)
            )
            zeros = self.format is Format.INT4_ZEROS
            offset *= splat((1 if zeros else self._offset()) / 8, lanes)
            for column in columns:
                at = tile.sums_at + row * PANEL + column
                own = offset * self._halves("zeros", column) if zeros else offset
                value = fma(cast(dots[row, column], "float32"), scale, own)
                store(tile.sums, at, fma(value, self._scales(column), load(tile.sums, at, lanes)))

    def _place(self, step: int, plane: int, column: int) -> int:
        return (1 + step * self.planes + plane) * PANEL + column

    def _dots(self, tile: Tile, columns: range) -> dict[tuple[int, int], Value]:
        """The exact dot product of each row with each vector of outputs' unsigned codes."""
        words = Form.INT8_RECORDS.words
        sums: dict[tuple[int, int, int], Value] = {}
        for step in _STEPS:
            fours = [
                let(load(tile.activations, tile.at + row * words + step))
                for row in range(tile.count)
            ]
            for column in columns:
                for plane in range(self.planes):
                    codes = let(self._codes(step, plane, column))
                    for row, four in enumerate(fours):
                        key = (row, column, plane)
                        sums[key] = let(add_products(self.isa, sums.get(key), codes, four))
        dots = {}
        for row, column in itertools.product(range(tile.count), columns):
            first, *others = (self._widen(sums[row, column, p], 16**p) for p in range(self.planes))
            dots[row, column] = sum(others, first)
        return dots

    def _offset(self) -> int:
        """What was added to every code to make it unsigned. sdot takes 8-bit codes signed."""
        if self.isa.dot == "sdot" and self.format is Format.INT8:
            return 0
        return 2 ** (self.format.bits - 1)

    def _codes(self, step: int, plane: int, column: int) -> Value:
        """For each output, a word with the codes of four inputs."""
        lanes = self.isa.lanes
        if self._unpacked is not None:
            codes = load(self._unpacked, self._place(step, plane, column), lanes)
            return bits(f"uint32x{lanes}", codes)
        row, high = (step % 4, step // 4) if self.format.bits == 4 else (step, plane)
        words = load(self.matrix, self.at + row * PANEL + column, lanes)
        if self.format.bits == 4 or self.planes == 2:
            words = words >> splat(4, lanes, "uint32") if high else words
            return words & splat(0x0F0F0F0F, lanes, "uint32")
        return words if self._offset() else words ^ splat(0x80808080, lanes, "uint32")

    def _scales(self, column: int) -> Value:
        if self._unpacked is not None:
            return load(self._unpacked, column, self.isa.lanes)
        return self._halves("scales", column)

    def _halves(self, field: str, column: int) -> Value:
        lanes, at = self.isa.lanes, self.at + field_word(self.format, field)
        words = load(self.matrix, at + column // 2, lanes // 2)
        return cast(bits(f"float16x{lanes}", words), "float32")

    def _widen(self, total: Value, weight: int) -> Value:
        if self.isa.dot != "vpmaddubsw":
            return total
        return llvm("int32x8", "x86.avx2.pmadd.wd", total, splat(weight, 16, "int16"))


def add_products(isa: Isa, total: Value | None, codes: Value, four: Value) -> Value:
    """Add to each lane the products of its four codes with the four bytes of a word."""
    lanes = isa.lanes
    ints, floats, shorts = f"int32x{lanes}", f"float32x{lanes}", f"int16x{2 * lanes}"
    operands = [bits(f"int8x{4 * lanes}", x) for x in (codes, splat(four, lanes))]
    if isa.dot == "vpmaddubsw":  # Eight steps fit: 8 * 2 * 15 * 127 < 2**15.
        products = llvm(shorts, "x86.avx2.pmadd.ub.sw", *operands)
        if total is None:
            return products
        # The fence keeps LLVM from reordering the sums, which makes it spill them.
        return bits(shorts, llvm(floats, "arithmetic.fence", bits(floats, total + products)))
    total = splat(0, lanes, "int32") if total is None else total
    if isa.dot == "vpdpbusd":
        return llvm(ints, "x86.avx512.vpdpbusd.512", total, *operands)
    if isa.dot == "sdot":
        return llvm(ints, "aarch64.neon.sdot", total, *operands)
    for shift in range(0, 32, 8):
        code = codes >> splat(shift, lanes, "uint32") & splat(255, lanes, "uint32")
        total += bits(ints, code) * splat(four << 24 - shift >> 24, lanes)
    return total
