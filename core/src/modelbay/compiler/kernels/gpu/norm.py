"""Norms: a block for each row, whose threads keep their share of it in registers."""

import contextlib
import operator
from collections.abc import Iterator

from tvm import tirx

from modelbay.compiler.kernels.builder import Value, arguments, kernel, let, size_variable, when
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    Reducer,
    Register,
    ceil_div,
    launch,
    local,
    narrow,
    real,
    store,
    unrolled,
)
from modelbay.layers.operations import Normalize
from modelbay.target import Gpu


@kernel
def normalize(gpu: Gpu, norm: Normalize, width: int, biased: bool) -> None:
    rows = size_variable("rows")
    x, gain, bias, out = arguments(
        Form.PLAIN.spec("x", rows, width),
        ("gain", (width,), "float32"),
        ("bias", (width,), "float32") if biased else None,
        Form.PLAIN.spec("out", rows, width),
    )
    threads = min(gpu.threads, ceil_div(width, 4 * WARP) * WARP)
    steps = ceil_div(width, threads)
    with launch(threads, narrow(rows)) as (thread, row):
        reduce, values = Reducer(thread, threads), local(steps)

        @contextlib.contextmanager
        def own_columns() -> Iterator[tuple[Value, Value]]:
            with unrolled(steps) as step:
                column = let(step * threads + thread)
                with when(column < width) if width % threads else contextlib.nullcontext():
                    yield step, column

        def mean(squared: bool) -> Value:
            total = Register(real(0))
            with own_columns() as (step, _):
                total.add(values[step] * values[step] if squared else values[step])
            return let(reduce(total.get(), operator.add) / real(width))

        with own_columns() as (step, column):
            store(values, step, x[row * width + column])
        if norm.centre:
            centre = mean(squared=False)
            with own_columns() as (step, _):
                store(values, step, values[step] - centre)
        factor = let(real(1) / tirx.sqrt(mean(squared=True) + real(norm.eps)))
        with own_columns() as (step, column):
            value = values[step] * factor * (gain[column] + real(norm.offset))
            store(out, row * width + column, value + bias[column] if biased else value)
