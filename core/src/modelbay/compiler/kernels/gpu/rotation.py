"""The Hadamard rotation of activations, for a matrix whose format is `rotated`."""

from modelbay.compiler.kernels.builder import arguments, kernel, let, minimum, select, size_variable
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu.ir import for_each, narrow, real
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.quantization.formats import GROUP


@kernel
def rotate(width: int, form: Form) -> None:
    """Rotate each group of 32 as `rotate_groups` does. A partial last group stays as it is."""
    rows = size_variable("rows")
    x, out = arguments(Form.PLAIN.spec("x", rows, width), form.spec("out", rows, width))
    x, out = GpuRows(x, width), GpuRows(out, width, form)
    with for_each(narrow(rows), out.padded) as (row, column):
        first = let(column // GROUP * GROUP)
        sums = [x.at(row, minimum(first + place, width - 1)) for place in range(GROUP)]
        for bit in range(GROUP.bit_length() - 1):
            sign = let(select(column // (1 << bit) % 2 == 0, real(1), real(-1)))
            sums = [let(a + sign * b) for a, b in zip(sums[::2], sums[1::2], strict=True)]
        own = x.at(row, minimum(column, width - 1))
        out.store(row, column, select(first + GROUP <= width, sums[0] * real(GROUP**-0.5), own))
