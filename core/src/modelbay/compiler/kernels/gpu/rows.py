"""Reading and writing activations on a GPU: plain float32, or 16-bit records for tensor cores.

A 16-bit record has its 32 values in the order that a warp reads them. The inputs 4p to 4p + 3 of
both halves are adjacent, so one load gives a thread its part. Padding is zero.
"""

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, bits, let, minimum, select
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.ir import for_each, load_vector, real, scratch, store, word
from modelbay.quantization.formats import FLOAT16, FLOAT32, GROUP, whole_groups
from modelbay.quantization.panels import Packing
from modelbay.target import Gpu
from modelbay.target.gpu import TENSOR_CORES


def form_for(gpu: Gpu, matrix: Packing) -> Form:
    """The form in which a matrix reads its input.

    Tensor cores get bfloat16 unless the weights are float16, because some models' activations
    overflow float16.
    """
    if FLOAT32 in matrix.formats or not gpu.has(TENSOR_CORES):
        return Form.PLAIN
    return Form.FLOAT16_RECORDS if matrix.formats == [FLOAT16] else Form.BFLOAT16_RECORDS


@attrs.frozen(eq=False)
class GpuRows:
    """A tensor of activations in one `Form`."""

    buffer: Buffer
    width: int
    form: Form = Form.PLAIN

    @classmethod
    def scratch(cls, count: Value, width: int, form: Form = Form.PLAIN) -> "GpuRows":
        _, (_, size), dtype = form.spec("", 1, width)
        return cls(scratch(count * size, dtype), width, form)

    @property
    def kind(self) -> str:
        """PTX's name for the 16-bit type."""
        return "f16" if self.form is Form.FLOAT16_RECORDS else "bf16"

    @property
    def padded(self) -> int:
        """The width with its padding. A kernel must store all of these columns."""
        return self.width if self.form is Form.PLAIN else whole_groups(self.width) * GROUP

    def store(self, row: Value, column: Value, value: Value) -> None:
        if self.form is Form.PLAIN:
            return store(self.buffer, row * self.width + column, value)
        if self.padded > self.width:
            value = select(column < self.width, value, real(0))
        pair = ptx.pack_pair(self.kind, let(value), real(0))
        place = self._place(row, column)
        return ptx.store_half(self.buffer, place // 2, place % 2, pair)

    def at(self, row: Value, column: Value) -> Value:
        if self.form is Form.PLAIN:
            return self.buffer[row * self.width + column]
        place = self._place(row, column)
        low, high = self._unpack(let(self.buffer[place // 2]))
        return select(place % 2 == 0, low, high)

    def four(self, row: Value, group: Value, run: Value) -> list[Value]:
        """The values 4 * run to 4 * run + 3 of a group. Padding reads as zero."""
        if self.form is not Form.PLAIN:
            pairs = load_vector(self.buffer, self._place(row, group * GROUP + run * 4) // 4, 2)
            return [value for pair in pairs for value in self._unpack(pair)]
        if self.width % GROUP == 0:
            return load_vector(self.buffer, row * (self.width // 4) + group * (GROUP // 4) + run)
        columns = [let(group * GROUP + run * 4 + step) for step in range(4)]
        return [
            let(select(at < self.width, self.at(row, minimum(at, self.width - 1)), real(0)))
            for at in columns
        ]

    def part(self, row: Value, group: Value, part: Value) -> Value:
        """The index, in vectors of four words, of a thread's part of a 16-bit record."""
        return (row * whole_groups(self.width) + group) * 4 + part

    def as_form(self, form: Form, count: Value) -> "GpuRows":
        """Convert `count` plain rows to `form`. Any real conversion costs a launch."""
        if form is self.form:
            return self
        made = GpuRows.scratch(count, self.width, form)
        with for_each(count, made.padded) as (row, column):
            made.store(row, column, self.at(row, minimum(column, self.width - 1)))
        return made

    def _place(self, row: Value, column: Value) -> Value:
        within = column % 16 // 4 * 8 + column % GROUP // 16 * 4 + column % 4
        return let(row * self.padded + column // GROUP * GROUP + within)

    def _unpack(self, pair: Value) -> list[Value]:
        if self.form is Form.FLOAT16_RECORDS:
            return ptx.unpack_halves(pair)
        return [let(bits("float32", x)) for x in (pair << word(16), pair & word(0xFFFF0000))]
