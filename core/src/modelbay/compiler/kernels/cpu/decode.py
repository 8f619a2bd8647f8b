"""Dequantizes weight records, a vector of outputs at a time. See `quantization/records.py`."""

from typing import Self

import attrs
import numpy as np
from tvm import tirx

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let, minimum, select
from modelbay.compiler.kernels.cpu.ir import cast, index, load, splat
from modelbay.compiler.kernels.packed import PanelPlace, choose_by_bits
from modelbay.quantization.formats import BFLOAT16, E4M3, GROUP, Format
from modelbay.quantization.panels import Section
from modelbay.quantization.records import (
    PANEL,
    block_records,
    block_words,
    field_dtype,
    field_word,
    planes,
)


@attrs.frozen(eq=False)
class RecordReader:
    """Reads the fields of one weight record. Each method loads `lanes` outputs from `column` on."""

    format: Format
    matrix: Buffer
    block: Value
    """The word offset of the record's block in the matrix."""
    number: Value
    """The record's index within its block."""
    lanes: int

    @classmethod
    def at(
        cls, matrix: Buffer, place: PanelPlace, section: Section, group: Value, lanes: int
    ) -> Self:
        block, number = place.record(section, group)
        word = let(block * block_words(section.format) + section.start)
        return cls(section.format, matrix, word, number, lanes)

    def group_of(self, first: int) -> Value:
        """The block's quantization group that the record's input `first` belongs to. It is the row
        to read in fields such as `scales`."""
        return (self.number * GROUP + first) // self.format.group

    def field(self, name: str, row: Value, column: Value, dtype: np.dtype | None = None) -> Value:
        dtype = dtype or field_dtype(self.format, name)
        per_word = 4 // dtype.itemsize
        at = self.block + field_word(self.format, name) + row * (PANEL // per_word)
        words = load(self.matrix, at + column // per_word, self.lanes // per_word)
        return bits(f"{dtype.name}x{self.lanes}", words)

    def code_words(self, row: Value, column: Value) -> Value:
        return self.field("codes", self.number * self.format.bits + row, column)

    def numbers(self, name: str, group: Value, column: Value) -> Value:
        """A group's `scales`, `zeros` or `minimums` as float32, times the block's if it has one."""
        stored = self.field(name, group, column)
        if name == "scales" and self.format.scales == "e8m0":
            return bits(f"float32x{self.lanes}", cast(stored, "uint32") << self.each(23))
        if name == "zeros" or not self.format.block:
            return cast(stored, "float32")
        outer = cast(self.field(f"block_{name}", 0, column), "float32")
        return cast(cast(stored, "int32"), "float32") * outer

    def each(self, number: int) -> Value:
        """A uint32 constant in every lane."""
        return splat(number, self.lanes, "uint32")


class Decoder:
    """Dequantizes a record's weights to float32, exactly. What its inputs share is read once."""

    def __init__(self, record: RecordReader, column: Value) -> None:
        self._record, self._column, format = record, column, record.format
        groups = [record.group_of(0)]
        if format.group % GROUP:  # A record then has inputs of two groups.
            last = block_records(format) * GROUP // format.group - 1
            groups.append(minimum(index(groups[0] + 1), last))
            self._split = let(index((groups[0] + 1) * format.group - record.number * GROUP))
        present = {"scales": format.has_codes, "zeros": format.zeros, "minimums": format.minimums}
        self._numbers = {
            name: [let(record.numbers(name, group, column)) for group in groups]
            for name, has in present.items()
            if has
        }
        if format == E4M3:  # Its bits are read with float16's exponent bias.
            self._numbers["scales"] = [let(self._numbers["scales"][0] * splat(256.0, record.lanes))]

    def weights(self, step: Value) -> Value:
        """A vector of outputs' weights for the record's input number `step`."""
        record, format, lanes = self._record, self._record.format, self._record.lanes
        if format == BFLOAT16:
            wide = cast(record.field("codes", step, self._column), "uint32")
            return bits(f"float32x{lanes}", wide << record.each(16))
        if not format.has_codes:
            return cast(record.field("codes", step, self._column, format.dtype), "float32")
        own = {
            name: select(step < self._split, *values) if len(values) > 1 else values[0]
            for name, values in self._numbers.items()
        }
        if format.is_float8:
            return self._float8(step) * own["scales"]
        code = let(self._code(step))
        if format.table:
            table = [splat(value, lanes) for value in format.table]
            values = choose_by_bits(table, lambda n: code & record.each(2**n) > record.each(0))
        else:
            values = cast(bits(f"int32x{lanes}", code), "float32")
        if format.offset:
            values -= own["zeros"] if format.zeros else splat(float(format.offset), lanes)
        values *= own["scales"]
        return values + own["minimums"] if format.minimums else values

    def _code(self, step: Value) -> Value:
        record, code = self._record, None
        for width, low in planes(record.format):
            words = record.code_words(low + step // 4 % width, self._column)
            shift = (step % 4 * 8 + step // (4 * width) * width).astype("uint32")
            part = words >> splat(shift, record.lanes) & record.each(2**width - 1)
            code = part if code is None else code | part << record.each(low)
        return code

    def _float8(self, step: Value) -> Value:
        """Widen FP8 through float16, whose subnormals line up with it.

        TVM's own cast gets subnormals and zero wrong.
        """
        record, column = self._record, self._column
        # A whole panel is widened at once, in full vectors. LLVM shares that between the columns.
        if whole := isinstance(column, int):
            record, column = attrs.evolve(record, lanes=PANEL), 0
        code = bits(f"int8x{record.lanes}", record.field("codes", step, column))

        def each(number: int) -> Value:
            return splat(number, record.lanes, "int16")

        half = let(cast(code, "int16") << each(7 if record.format == E4M3 else 8))
        if record.format == E4M3:
            # The exponent's fifth bit is now the sign. Only NaN, all ones, carries into it.
            half = let(half ^ (half + each(0x80) & each(0x4000)))
        if whole:
            half = tirx.Shuffle(
                [half], list(range(self._column, self._column + self._record.lanes))
            )
        return cast(bits(f"float16x{self._record.lanes}", half), "float32")


def row_factors(
    matrix: Buffer, place: PanelPlace, output: Value, lanes: int, inverse: bool = False
) -> Value:
    """The per-output powers of two that scale the weights; see `quantization/panels.py`."""
    words = load(matrix, place.packing.exponents_start + place.number * PANEL + output, lanes)
    one, shifted = splat(127 << 23, lanes, "uint32"), words << splat(23, lanes, "uint32")
    return bits(f"float32x{lanes}".removesuffix("x1"), one - shifted if inverse else one + shifted)
