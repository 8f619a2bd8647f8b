"""Per-row formulas, such as norms: as kernels of their own, or fused into another kernel."""

import contextlib
import math
from collections.abc import Callable, Sequence

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    size_variable,
    when,
)
from modelbay.compiler.kernels.cpu.formulas import CpuEvaluator, View, read, reshaped
from modelbay.compiler.kernels.cpu.ir import (
    for_each_row,
    heap,
    index,
    load,
    loop,
    parallel,
    splat,
    store,
)
from modelbay.compiler.kernels.cpu.rows import CpuRows
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.program import RESULT, Program
from modelbay.layers.formula import (
    Argument,
    Elementwise,
    Formula,
    Number,
    ReshapeTerm,
    Slice,
    in_order,
)
from modelbay.quantization.formats import GROUP, whole_groups

_WIDE = 1 << 14
"""Rows at least this wide, such as logits, are each split between threads."""


@kernel
def rowwise(program: Program, form: Form) -> None:
    rows, width = size_variable("rows"), program.output.size
    *sources, out = arguments(*program.specs(rows), form.spec("out", rows, width))
    fused, result = CpuFusedProgram(program, sources), CpuRows(out, rows, width, form)
    steps = in_order([program.output])
    flat = all(isinstance(x.op, Argument | Number | Elementwise | ReshapeTerm) for x in steps)
    if flat and width >= _WIDE and all(x.size in (1, width) for x in steps):
        parts = -(-width // _WIDE)
        with parallel(rows * parts) as task:
            fused.write(result, let(task // parts), share=(let(task % parts), parts))
    else:
        for_each_row(rows, lambda row: fused.write(result, row))


@kernel
def take_rows(width: int, form: Form) -> None:
    """Gather the rows that `numbers` lists, without requantizing them."""
    rows, kept = size_variable("rows"), size_variable("kept")
    x, numbers, out = arguments(
        form.spec("x", rows, width), ("numbers", (kept,), "int32"), form.spec("out", kept, width)
    )
    source, result = CpuRows(x, rows, width, form), CpuRows(out, kept, width, form)

    def take(row: Value) -> None:
        with loop(whole_groups(width)) as group:
            result.put_stored(row, group, source.get_stored(index(load(numbers, row)), group))

    for_each_row(kept, take)


@attrs.frozen(eq=False)
class CpuFusedProgram:
    """A `Program` bound to the buffers of its sources."""

    program: Program
    sources: Sequence[Buffer]

    def evaluator(
        self, roots: Sequence[Formula], row: Value, result: View | None = None
    ) -> CpuEvaluator:
        views = {} if result is None else {RESULT.number: result}
        for number, source in enumerate(self.program.sources):
            offset = row * source.size if source.per_row else 0
            views[number] = View.dense(self.sources[number], offset, source.shape)
        return CpuEvaluator(roots, views)

    def stage(
        self, inputs: Sequence[Formula], per_row: Sequence[bool], rows: Value
    ) -> list[Callable[[Value], View]]:
        """Run the prologue, and return for each input a function from a row to its view.

        An input that is only a view of a source is read in place. The others are computed into
        buffers.
        """
        computed = {
            x: varies for x, varies in zip(inputs, per_row, strict=True) if not _is_source_view(x)
        }
        buffers = {x: heap(rows * x.size if varies else x.size) for x, varies in computed.items()}

        def find(x: Formula) -> Callable[[Value], View]:
            if x not in computed:
                return lambda row: self.evaluator([x], row).view(x)
            return lambda row: View.dense(buffers[x], row * x.size if computed[x] else 0, x.shape)

        def compute(row: Value, varying: bool) -> None:
            roots = [x for x, varies in computed.items() if varies == varying]
            evaluator = self.evaluator(roots, row)
            for x in roots:
                evaluator.store(x, find(x)(row))

        compute(0, varying=False)
        if any(computed.values()):
            for_each_row(rows, lambda row: compute(row, varying=True))
        return list(map(find, inputs))

    def write(
        self,
        out: CpuRows,
        row: Value,
        result: View | None = None,
        share: tuple[Value, int] = (0, 1),
    ) -> None:
        """Run the epilogue for a row. With `share` = (n, parts), only for the n-th part of it."""
        output, (part, parts) = self.program.output, share
        value = self.evaluator([output], row, result).value(output)
        value = reshaped(value, output.shape, (output.size,))
        whole, rest = divmod(output.size, GROUP)
        if whole:
            first = whole * part // parts
            with loop(whole * (part + 1) // parts - first, start=first) as group:
                out.put(row, group, read(value, [group * GROUP], -1, GROUP))
        if rest:
            with when(part == parts - 1) if parts > 1 else contextlib.nullcontext():
                last = View.temporary((GROUP,))
                store(last.buffer, 0, splat(0.0, GROUP))
                store(last.buffer, 0, read(value, [whole * GROUP], -1, rest))
                out.put(row, index(whole), read(last, [0], -1, GROUP))


def _is_source_view(x: Formula) -> bool:
    """Whether `x` is a contiguous run of one source's values."""
    if isinstance(x.op, Slice):
        return math.prod(x.shape[: x.op.axis]) == 1 and _is_source_view(x.inputs[0])
    return (
        _is_source_view(x.inputs[0])
        if isinstance(x.op, ReshapeTerm)
        else isinstance(x.op, Argument)
    )
