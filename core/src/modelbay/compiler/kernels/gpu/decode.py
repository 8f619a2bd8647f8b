"""A record's weights as floats, exactly. `quantization/panels.py` describes the records.

A warp reads a whole record with a few wide loads: a thread takes a quad, which is four
neighbouring outputs, and a part, which is the inputs 4p to 4p + 3 of each half of the group.
"""

import functools

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let, select
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.halves import unpack_halves
from modelbay.compiler.kernels.gpu.ir import integer, load_vector, real, word
from modelbay.quantization.formats import Format
from modelbay.quantization.panels import PANEL, field_word, record_words
from modelbay.target import Gpu

QUADS, PARTS = 8, 4


@attrs.frozen(eq=False)
class Run:
    """Four inputs of four outputs."""

    codes: list[list[Value]]
    """[output][input]"""
    scales: list[Value] | None
    """For each output."""

    def weights(self) -> list[list[Value]]:
        if self.scales is None:
            return self.codes
        pairs = zip(self.codes, self.scales, strict=True)
        return [[code * scale for code in codes] for codes, scale in pairs]


@attrs.define(eq=False, slots=False)
class Piece:
    """One thread's share of the n-th record. What both halves need is read once."""

    gpu: Gpu
    format: Format
    matrix: Buffer
    record: Value
    quad: Value
    part: Value

    def run(self, half: Value) -> Run:
        first = let(integer(half * 16 + self.part * 4))
        if self.format is Format.INT3:
            return self._int3(half, first)
        if self.format is Format.INT8:
            words = self._field("codes", half * 4 + self.part, 32)
            return Run([self._integers(each, 8, 0, 128) for each in words], self._scales)
        if self.format.bits == 4:
            return Run(self._int4(half), self._scales)
        rows = [self._floats(first + step) for step in range(4)]
        codes = [list(column) for column in zip(*rows, strict=True)]
        return Run(codes, self._scales if self.format.is_float8 else None)

    def _floats(self, row: Value) -> list[Value]:
        words = self._field("codes", row, self.format.bits)
        if self.format is Format.FLOAT32:
            return [bits("float32", each) for each in words]
        if self.format is Format.BFLOAT16:
            wide = (part for w in words for part in (w << word(16), w >> word(16) << word(16)))
            return [let(bits("float32", each)) for each in wide]
        if self.format is Format.FLOAT16:
            return self._halves(words)
        # FP8 goes through float16, whose subnormals line up.
        pairs = [let(each & word(0x00FF00FF)) for each in (words[0], words[0] >> word(8))]
        even, odd = (unpack_halves(self.gpu, let(self._as_halves(pair))) for pair in pairs)
        return [even[0], odd[0], even[1], odd[1]]

    def _as_halves(self, pair: Value) -> Value:
        if self.format is Format.E5M2:
            return pair << word(8)
        size, sign = let(pair & word(0x007F007F)), word(0x00800080)
        # Only NaN, whose bits are all ones, carries into the fifth bit of the exponent.
        return (pair & sign) << word(8) | (size | (size + word(0x00010001)) & sign) << word(7)

    def _int4(self, half: Value) -> list[list[Value]]:
        if isinstance(half, int):
            words, shift = self._nibbles, 4 * half
        else:
            words, shift = [let(each >> word(half * 4)) for each in self._nibbles], 0
        if self.format is Format.INT4:
            return [self._integers(each, 4, shift, 8) for each in words]
        pairs = zip(words, self._zeros, strict=True)
        return [[let(code - zero) for code in self._integers(w, 4, shift, 0)] for w, zero in pairs]

    def _int3(self, half: Value, first: Value) -> Run:
        codes = []
        for low, high in zip(
            self._field("codes", half, 32), self._field("codes", 2, 32), strict=True
        ):
            low, high = let(low >> word(self.part * 8)), let(high >> word(first) << word(2))
            joined = (low >> word(2 * n) & word(3) | high >> word(n) & word(4) for n in range(4))
            codes.append([self._exactly(each, 3, 0, 4) for each in joined])
        rows = [self._field("scales", row, 16) for row in (0, 1)]
        s, t = (integer(words[0] >> word(15) & word(1)) for words in rows)
        early = let(8 + 8 * s + 16 * t)
        words = [
            let(select(first < early, *pair) & word(0x7FFF7FFF)) for pair in zip(*rows, strict=True)
        ]
        return Run(codes, self._halves(words))

    def _integers(self, packed: Value, width: int, shift: int, zero: int) -> list[Value]:
        """From each byte of a word, the code of `width` bits at `shift`, less `zero`."""
        pairs = packed, let(packed >> word(16))
        return [self._exactly(pair, width, at, zero) for pair in pairs for at in (shift, shift + 8)]

    def _exactly(self, packed: Value, width: int, shift: int, zero: int) -> Value:
        """A code becomes the last bits of a large float: converting an integer would be slower."""
        mask, exponent = word(2**width - 1 << shift), word(127 + 23 - shift << 23)
        if self.gpu.kind == "cuda":
            large = ptx.mask_and_set(packed, mask, exponent)
        else:
            large = packed & mask | exponent
        return let(bits("float32", large) - real(2 ** (23 - shift) + zero))

    @functools.cached_property
    def _nibbles(self) -> list[Value]:
        return self._field("codes", self.part, 32)

    @functools.cached_property
    def _zeros(self) -> list[Value]:
        return self._halves(self._field("zeros", 0, 16))

    @functools.cached_property
    def _scales(self) -> list[Value]:
        if not self.format.is_float8:
            return self._halves(self._field("scales", 0, 16))
        unit = real(code_unit(self.format))
        return [let(bits("float32", each) * unit) for each in self._field("scales", 0, 32)]

    def _halves(self, words: list[Value]) -> list[Value]:
        return [value for pair in words for value in unpack_halves(self.gpu, pair)]

    def _field(self, name: str, row: Value, width: int) -> list[Value]:
        """The words that hold the quad's values of `width` bits in one row of a field."""
        lanes = 4 * width // 32
        start = self.record * (record_words(self.format) // lanes)
        start += field_word(self.format, name) // lanes
        return load_vector(self.matrix, start + row * (PANEL // 4) + self.quad, lanes)


def code_unit(format: Format) -> int:
    """A `Run` has codes this many times too small, and scales to match.

    E4M3's bits are read with float16's exponent bias.
    """
    return 256 if format is Format.E4M3 else 1
