"""Kernels that treat each row on its own: norms, and a mere change of form."""

from collections.abc import Callable

from tvm import tirx

from modelbay.compiler.kernels.builder import Value, arguments, kernel, let, select, size_variable
from modelbay.compiler.kernels.cpu.ir import Register, fma, for_each_row, loop, splat, sum_lanes
from modelbay.compiler.kernels.cpu.rows import Rows
from modelbay.compiler.kernels.forms import Form
from modelbay.layers.operations import Normalize
from modelbay.quantization.formats import GROUP, whole_groups


@kernel
def reform(width: int, form: Form) -> None:
    rows = size_variable("rows")
    x, out = arguments(Form.PLAIN.spec("x", rows, width), form.spec("out", rows, width))

    def emit_row(row: Value) -> None:
        with loop(whole_groups(width)) as group:
            Rows(out, rows, width, form).put(row, group, Rows(x, rows, width).get(row, group))

    for_each_row(rows, emit_row)


@kernel
def normalize(norm: Normalize, width: int, biased: bool, form: Form) -> None:
    rows, groups = size_variable("rows"), whole_groups(width)
    x, gain, bias, out = arguments(
        Form.PLAIN.spec("x", rows, width),
        ("gain", (width,), "float32"),
        ("bias", (width,), "float32") if biased else None,
        form.spec("out", rows, width),
    )
    source, zero = Rows(x, rows, width), splat(0.0, GROUP)

    def mean_of(add: Callable[[Value, Value], Value]) -> Value:
        sums = Register(zero)
        with loop(groups) as group:
            sums.set(add(group, sums.get()))
        return let(sum_lanes(sums.get()) / float(width))

    def emit_row(row: Value) -> None:
        mean = mean_of(lambda group, sums: sums + source.get(row, group)) if norm.centre else None

        def centred(group: Value) -> Value:
            values = source.get(row, group)
            if mean is None:
                return values
            left = splat((width - group * GROUP).astype("int32"), GROUP)
            return let(select(tirx.Ramp(0, 1, GROUP) < left, values - splat(mean, GROUP), zero))

        variance = mean_of(lambda group, sums: fma(values := centred(group), values, sums))
        factor = let(1.0 / tirx.sqrt(variance + norm.eps))
        with loop(groups) as group:
            gains = Rows(gain, 1, width).get(0, group)
            gains = gains + splat(norm.offset, GROUP) if norm.offset else gains
            unit = centred(group) * splat(factor, GROUP)
            values = (
                fma(unit, gains, Rows(bias, 1, width).get(0, group)) if biased else unit * gains
            )
            Rows(out, rows, width, form).put(row, group, values)

    for_each_row(rows, emit_row)
