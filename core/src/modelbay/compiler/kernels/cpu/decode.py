"""A record's weights as floats, exactly. `quantization/panels.py` describes the records."""

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let, select
from modelbay.compiler.kernels.cpu.ir import cast, load, splat
from modelbay.quantization.formats import Format
from modelbay.quantization.panels import PANEL, field_word


class Decoder:
    """For `lanes` outputs from `column` on. What all 32 inputs share is read once."""

    def __init__(
        self, format: Format, matrix: Buffer, at: Value, column: Value, lanes: int
    ) -> None:
        self._format, self._matrix, self._at = format, matrix, at
        self._column, self._lanes = column, lanes
        if format.is_float8:
            self._scales = let(self._field("scales", 0, "float32", 32))
            if format is Format.E4M3:  # Its bits are read with float16's exponent bias.
                self._scales = let(self._scales * splat(256.0, lanes))
        elif format is Format.INT3:
            signs = [load(matrix, at + field_word(format, "scales") + n * 16) for n in (0, 1)]
            first, second = (cast(sign >> 15 & 1, "int64") for sign in signs)
            self._split = let(8 + 8 * first + 16 * second)
            self._scales, self._later_scales = (let(self._size("scales", row)) for row in (0, 1))
        elif format.has_codes:
            self._scales = let(self.halves("scales"))

    def halves(self, field: str, row: Value = 0) -> Value:
        return cast(self._field(field, row, "float16", 16), "float32")

    def weights(self, step: Value) -> Value:
        """Of the record's input number `step`."""
        match self._format:
            case Format.FLOAT32:
                return self._field("codes", step, "float32", 32)
            case Format.FLOAT16:
                return self.halves("codes", step)
            case Format.BFLOAT16:
                wide = cast(self._field("codes", step, "uint16", 16), "uint32")
                return bits(f"float32x{self._lanes}", wide << self._each(16))
            case Format.E4M3 | Format.E5M2:
                return self._float8(step) * self._scales
            case Format.INT3:
                high = self._bits(2, step, 1) << self._each(2)
                code = self._bits(step // 16, step % 16 * 2, 3) | high
                scales = select(step < self._split, self._scales, self._later_scales)
            case Format.INT8:
                code, scales = self._bits(step // 4, step % 4 * 8, 255), self._scales
            case _:
                shift = step % 4 * 8 + step // 16 * 4
                code, scales = self._bits(step % 16 // 4, shift, 15), self._scales
        zero = splat(2.0 ** (self._format.bits - 1), self._lanes)
        if self._format is Format.INT4_ZEROS:
            zero = self.halves("zeros")
        return (cast(bits(f"int32x{self._lanes}", code), "float32") - zero) * scales

    def _float8(self, step: Value) -> Value:
        """Through float16, whose subnormals line up. TVM's own cast gets them and zero wrong."""
        code = let(cast(self._field("codes", step, "uint8", 8), "uint16"))

        def each(number: int) -> Value:
            return splat(number, self._lanes, "uint16")

        half = code << each(8)
        if self._format is Format.E4M3:
            size = let(code & each(0x7F))
            # Only NaN, whose bits are all ones, carries into the fifth bit of the exponent.
            half = (half & each(0x8000)) | (size | ((size + each(1)) & each(0x80))) << each(7)
        return cast(bits(f"float16x{self._lanes}", half), "float32")

    def _size(self, field: str, row: int) -> Value:
        unsigned = self._field(field, row, "uint16", 16) & splat(0x7FFF, self._lanes, "uint16")
        return cast(bits(f"float16x{self._lanes}", unsigned), "float32")

    def _bits(self, row: Value, shift: Value, mask: int) -> Value:
        words = self._field("codes", row, "uint32", 32)
        return words >> splat(shift.astype("uint32"), self._lanes) & self._each(mask)

    def _each(self, number: int) -> Value:
        return splat(number, self._lanes, "uint32")

    def _field(self, name: str, row: Value, dtype: str, width: int) -> Value:
        per_word = 32 // width
        at = self._at + field_word(self._format, name) + row * (PANEL // per_word)
        words = load(self._matrix, at + self._column // per_word, self._lanes // per_word)
        return bits(f"{dtype}x{self._lanes}", words)
