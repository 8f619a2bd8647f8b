"""Dequantizes weight records to float32, exactly. `quantization/records.py` describes them.

A warp reads a whole record with a few wide loads. Each thread takes a *quad*, which is four
adjacent outputs, and a *part* p, which is the inputs 4p to 4p + 3 of each half of the group.
"""

import functools

import attrs
import numpy as np

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.halves import unpack_halves
from modelbay.compiler.kernels.gpu.ir import load_vector, local, real, store, word
from modelbay.compiler.kernels.packed import PanelPlace, as_words, choose_by_bits
from modelbay.quantization.formats import BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, GROUP, Format
from modelbay.quantization.panels import Section
from modelbay.quantization.records import (
    PANEL,
    block_dtype,
    block_records,
    block_words,
    field_dtype,
    field_word,
    planes,
)
from modelbay.target import Gpu

QUADS, PARTS = 8, 4
EACH_BYTE = 0x01010101


@attrs.frozen(eq=False)
class WeightPatch:
    """The weights of four outputs for four inputs."""

    codes: list[list[Value]]
    """[output][input]"""
    scales: list[Value] | None
    """Each output's scale, or `None` if the codes are the weights already."""

    def weights(self) -> list[list[Value]]:
        if self.scales is None:
            return self.codes
        pairs = zip(self.codes, self.scales, strict=True)
        return [[code * scale for code in codes] for codes, scale in pairs]


@attrs.frozen(eq=False)
class ThreadShare:
    """The weights of a panel that one thread reads, for one group of inputs."""

    gpu: Gpu
    matrix: Buffer
    place: PanelPlace
    group: Value
    quad: Value
    part: Value
    later: Value = 0
    """An offset to `group`. The group that it leads to must lie in the same block, unless each
    record is a block of its own."""

    def run(self, half: Value) -> WeightPatch:
        """Decode one half of the share, summed over all sections that contain the panel."""
        first, *others = sections = self.place.packing.sections
        if not others:
            return ShareDecoder(self, first).run(half)
        total = local(16)
        for at in range(16):
            store(total, at, real(0))
        for section in sections:
            with self.place.if_in(section):
                weights = ShareDecoder(self, section).run(half).weights()
                for at in range(16):
                    store(total, at, total[at] + weights[at // 4][at % 4])
        return WeightPatch(
            [[total[output * 4 + step] for step in range(4)] for output in range(4)], None
        )


class ShareDecoder:
    """Decodes a thread's share of one section's record. What both halves need is read only once."""

    def __init__(self, share: ThreadShare, section: Section) -> None:
        self._share, self._section, self.format = share, section, section.format
        self._block, self._record = share.place.record(section, share.group)
        if block_records(section.format) == 1:
            self._block += share.later
        else:
            self._record += share.later
        self._shared: dict[str, list[Value]] = {}

    def run(self, half: Value) -> WeightPatch:
        format = self.format
        if format.floats:
            rows = [self._floats(half * 4 + step) for step in range(4)]
            codes = [list(column) for column in zip(*rows, strict=True)]
            return WeightPatch(codes, self.numbers("scales", half) if format.is_float8 else None)
        words, shift = self.code_words(half)
        if format.table:
            codes = [[self._looked_up(w, shift + 8 * byte) for byte in range(4)] for w in words]
        else:
            offset = 0 if format.zeros else format.offset
            codes = [self._integers(each, format.bits, shift, offset) for each in words]
        if format.zeros:
            pairs = zip(codes, self.numbers("zeros", half), strict=True)
            codes = [[let(code - zero) for code in own] for own, zero in pairs]
        run = WeightPatch(codes, self.numbers("scales", half))
        if not format.minimums:
            return run
        pairs = zip(run.weights(), self.numbers("minimums", half), strict=True)
        return WeightPatch([[let(value + least) for value in own] for own, least in pairs], None)

    def words(self, name: str, number: Value) -> list[Value]:
        """Load the quad's values in one row of a field. `loads_of` lists the valid arguments."""
        return load_vector(self._share.matrix, *self.place_of(name, number))

    def place_of(self, name: str, number: Value) -> tuple[Value, int]:
        """Where `words` loads from: the vector's index, and its size in words."""
        format, lanes = self.format, field_dtype(self.format, name).itemsize
        start = self._block * (block_words(format) // lanes)
        start += (self._section.start + field_word(format, name)) // lanes
        return start + self._row(name, number) * QUADS + self._share.quad, lanes

    def _row(self, name: str, number: Value) -> Value:
        format, part = self.format, self._share.part
        if name.startswith("block_"):
            return 0
        if name != "codes":
            if format.group in (GROUP, GROUP // 2):
                return self._record * (GROUP // format.group) + number
            first = number * 16 + part * 4 if format.group % GROUP else 0
            return (self._record * GROUP + first) // format.group
        if format.floats:
            return number // 4 * 16 + part * 4 + number % 4
        if format.bits == 8:
            return self._record * 8 + number * 4 + part
        width, low = planes(format)[number]
        return self._record * format.bits + low + (part if width == 4 else part % width)

    def _floats(self, number: Value) -> list[Value]:
        words = self.words("codes", number)
        if self.format == FLOAT32:
            return [bits("float32", each) for each in words]
        if self.format == BFLOAT16:
            wide = (part for w in words for part in (w << word(16), w >> word(16) << word(16)))
            return [let(bits("float32", each)) for each in wide]
        if self.format == FLOAT16:
            return self._halves(words)
        # FP8 goes through float16, whose subnormals line up.
        pairs = [let(each & word(0x00FF00FF)) for each in (words[0], words[0] >> word(8))]
        even, odd = (self._halves([let(self._as_halves(pair))]) for pair in pairs)
        return [even[0], odd[0], even[1], odd[1]]

    def _as_halves(self, pair: Value) -> Value:
        if self.format == E5M2:
            return pair << word(8)
        size, sign = let(pair & word(0x007F007F)), word(0x00800080)
        # Only NaN, whose bits are all ones, carries into the fifth bit of the exponent.
        return (pair & sign) << word(8) | (size | (size + word(0x00010001)) & sign) << word(7)

    def code_words(self, half: Value) -> tuple[list[Value], int]:
        """For each output, a word with a code in each byte, and the bit at which codes start."""
        format, step = self.format, half * 4 + self._share.part
        if format.bits == 8:
            return self.words("codes", half), 0
        if format.bits == 4 and isinstance(half, int):
            return self._plane_words[0], 4 * half
        codes: list[Value] = []
        for (width, low), words in zip(planes(format), self._plane_words, strict=True):
            shift = word(half * 4 if width == 4 else step // width * width)
            parts = [each >> shift for each in words]
            if width < format.bits:
                parts = [(each & word((2**width - 1) * EACH_BYTE)) << word(low) for each in parts]
            codes = [a | b for a, b in zip(codes, parts, strict=True)] if codes else parts
        return [let(each) for each in codes], 0

    @functools.cached_property
    def _plane_words(self) -> list[list[Value]]:
        """Below 8 bits, the same words hold the thread's inputs of both halves."""
        return [self.words("codes", plane) for plane in range(len(planes(self.format)))]

    def _integers(self, packed: Value, width: int, shift: int, zero: int) -> list[Value]:
        """The `width`-bit code at `shift` in each byte of a word, minus `zero`, as floats."""
        pairs = packed, let(packed >> word(16))
        return [
            self._code_to_float(pair, width, at, zero)
            for pair in pairs
            for at in (shift, shift + 8)
        ]

    def _code_to_float(self, packed: Value, width: int, shift: int, zero: int) -> Value:
        """Put a code into a large float's mantissa and subtract, which beats a conversion."""
        mask, exponent = word(2**width - 1 << shift), word(127 + 23 - shift << 23)
        if self._share.gpu.kind == "cuda":
            large = ptx.mask_and_set(packed, mask, exponent)
        else:
            large = packed & mask | exponent
        return let(bits("float32", large) - real(2 ** (23 - shift) + zero))

    def _looked_up(self, packed: Value, shift: int) -> Value:
        """The table's value for the code that starts at bit `shift` of a word."""
        table, unit = self.format.table, self.format.table_unit

        def is_set(bit: int) -> Value:
            return packed & word(1 << shift + bit) > word(0)

        if unit is None:
            return let(bits("float32", choose_by_bits([*map(_float_bits, table)], is_set)))
        fours = [word(each) for each in as_words([int(value / unit) + 128 for value in table])]
        four = choose_by_bits(fours, lambda bit: is_set(bit + 2))
        level = self._code_to_float(
            four >> ((packed >> word(shift) & word(3)) << word(3)), 8, 0, 128
        )
        return level if unit == 1 else let(level * bits("float32", _float_bits(unit)))

    def numbers(self, name: str, half: Value) -> list[Value]:
        """The quad's `scales`, `zeros` or `minimums` for the thread's inputs of a half."""
        format = self.format
        if name in self._shared:
            return self._shared[name]
        values = self._converted(name, half if format.group % GROUP else 0)
        if format.block and name != "zeros":
            pairs = zip(values, self._converted(f"block_{name}", 0), strict=True)
            values = [let(inner * outer) for inner, outer in pairs]
        if format.is_float8:
            values = [let(each * real(code_unit(format))) for each in values]
        if format.group % GROUP == 0:
            self._shared[name] = values
        return values

    def _converted(self, name: str, number: Value) -> list[Value]:
        words, dtype = self.words(name, number), field_dtype(self.format, name).name
        if dtype == "float32":
            return [bits("float32", each) for each in words]
        if dtype == "float16":
            return self._halves(words)
        if dtype == "int8":
            return self._integers(let(words[0] ^ word(128 * EACH_BYTE)), 8, 0, 128)
        if self.format.scales != "e8m0":
            return self._integers(words[0], 8, 0, 0)
        exponents = (words[0] >> word(shift) & word(255) for shift in range(0, 32, 8))
        return [let(bits("float32", each << word(23))) for each in exponents]

    def _halves(self, words: list[Value]) -> list[Value]:
        return [value for pair in words for value in unpack_halves(self._share.gpu, pair)]


def loads_of(format: Format) -> list[tuple[str, int]]:
    """Every load that a thread makes from a record, as (field, number within the field)."""
    codes = 8 if format.floats else 2 if format.bits == 8 else len(planes(format))
    halves = 2 if format.group % GROUP else 1
    return [
        (name, number)
        for name in block_dtype(format).names or ()
        for number in range(codes if name == "codes" else 1 if "block_" in name else halves)
    ]


def _float_bits(value: float) -> Value:
    """A float32 constant as its bits. TVM prints floats with seven digits, which is not exact."""
    return word(int(np.float32(value).view(np.uint32)))


def code_unit(format: Format) -> int:
    """The factor by which a `WeightPatch`'s codes are too small and its scales too large.

    It arises because E4M3's bits are read with float16's exponent bias.
    """
    return 256 if format == E4M3 else 1


def row_factor(matrix: Buffer, place: PanelPlace, output: Value) -> Value:
    """The power of two that scales one output's weights; see `quantization/panels.py`."""
    exponent = matrix[place.packing.exponents_start + place.number * PANEL + output]
    return bits("float32", (exponent << word(23)) + word(127 << 23))
