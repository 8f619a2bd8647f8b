"""Per-row formulas, such as norms: as kernels of their own, or fused into another kernel."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    arguments,
    kernel,
    let,
    minimum,
    size_variable,
    when,
)
from modelbay.compiler.kernels.forms import Form
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.formulas import GpuEvaluator, Reader, stored_steps
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    both,
    ceil_div,
    for_each,
    launch,
    loop,
    narrow,
    scratch,
    store,
    unrolled,
    zeros,
)
from modelbay.compiler.kernels.gpu.overlap import wait_for_inputs
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.compiler.kernels.program import RESULT, Program
from modelbay.layers.formula import Argument, Formula, ReshapeTerm, in_order
from modelbay.target import Gpu
from modelbay.target.gpu import OVERLAP

_AT_ONCE, _LINE = 8, 32


@attrs.frozen(eq=False)
class ThreadElements:
    """The elements of a row that one thread computes. The last ones may lie past the row's end."""

    first: Value
    count: int = 1
    stride: int = 0

    @contextlib.contextmanager
    def each(self) -> Iterator[tuple[Value, Value]]:
        """Loop over the elements, yielding each one's index in the thread and in the row."""
        with unrolled(self.count) as turn:
            yield turn, let(self.first + turn * self.stride)


@kernel
def rowwise(gpu: Gpu, program: Program, form: Form) -> None:
    rows, width = size_variable("rows"), program.output.size
    *sources, out = arguments(*program.specs(rows), form.spec("out", rows, width))
    GpuFusedProgram(gpu, program, sources, narrow(rows)).write(
        [program.output], GpuRows(out, width, form)
    )


@attrs.frozen(eq=False)
class GpuFusedProgram:
    """A `Program` bound to the buffers of its sources."""

    gpu: Gpu
    program: Program
    sources: Sequence[Buffer]
    rows: Value

    @contextlib.contextmanager
    def for_values(
        self, roots: Sequence[Formula], count: int, result: Buffer = None, rows: Value = None
    ) -> Iterator[tuple[Value, ThreadElements, GpuEvaluator]]:
        """Launch a kernel over `count` elements of each row.

        Yields the row, the thread's elements, and an evaluator for `roots`. A row gets a block if
        the formulas have reductions or top-k; otherwise each element gets a thread.
        """
        rows = self.rows if rows is None else rows
        if not stored_steps(roots):
            with for_each(rows, count) as (row, number):
                yield row, ThreadElements(number), self._evaluator(roots, row, result)
            return
        widest = max(x.size for x in in_order(roots))
        threads = min(self.gpu.threads, ceil_div(widest, 4 * WARP) * WARP)
        at_once = min(ceil_div(count, threads), _AT_ONCE)
        with launch(threads, rows) as (thread, row):
            self._prefetch_weights(thread)
            values = self._evaluator(roots, row, result)
            values.run_in_block(self.gpu, roots, thread, threads)
            with loop(ceil_div(count, threads * at_once)) as step:
                yield (
                    row,
                    ThreadElements(let(step * at_once * threads + thread), at_once, threads),
                    values,
                )

    def write(
        self, roots: Sequence[Formula], out: GpuRows, result: Buffer = None, rows: Value = None
    ) -> None:
        """Write the concatenated values of `roots` to each row of `out`."""
        edges = list(itertools.accumulate((x.size for x in roots), initial=0))
        with self.for_values(roots, out.padded, result, rows) as (row, elements, values):
            # No store comes between the loads, so they are in flight together.
            kept = zeros(elements.count)
            with elements.each() as (turn, number):
                number = let(minimum(number, out.width - 1))
                for x, (start, stop) in zip(roots, itertools.pairwise(edges), strict=True):
                    inside = both(start <= number, number < stop)
                    with when(inside) if len(roots) > 1 else contextlib.nullcontext():
                        store(kept, turn, values.at(x, number - start))
            with elements.each() as (turn, number), when(number < out.padded):
                out.store(row, number, kept[turn])

    def stage(self, roots: Sequence[Formula], per_row: bool) -> list[Callable[[Value], Reader]]:
        """Run the prologue, and return for each root a function from a row to its reader.

        A root that is a source is read in place. The others are computed, all in one launch.
        """
        computed = list(dict.fromkeys(x for x in roots if self.source_of(x) is None))
        *starts, width = itertools.accumulate((x.size for x in computed), initial=0)
        rows = self.rows if per_row else 1
        if computed:
            self.write(computed, GpuRows(staged := scratch(rows * width), width), rows=rows)

        def find(x: Formula) -> Callable[[Value], Reader]:
            buffer, start, step = self.source_of(x), 0, x.size
            if buffer is None:
                buffer, start, step = staged, starts[computed.index(x)], width
            return lambda row: reader(buffer, row * step + start if per_row else start)

        return list(map(find, roots))

    def source_of(self, x: Formula) -> Buffer:
        """The source's buffer if `x` is only a source, perhaps reshaped. Otherwise `None`."""
        op = x.inputs[0].op if isinstance(x.op, ReshapeTerm) else x.op
        return self.sources[op.number] if isinstance(op, Argument) else None

    @contextlib.contextmanager
    def result(self, size: int, out: Buffer, form: Form) -> Iterator[GpuRows]:
        """Yield where the operation writes its rows of `size`; then run the epilogue into `out`."""
        final = GpuRows(out, self.program.output.size, form)
        if not self.program.has_epilogue and final.padded == size:
            yield final
            return
        yield (result := GpuRows.scratch(self.rows, size))
        self.write([self.program.output], final, result.buffer)

    def _prefetch_weights(self, thread: Value) -> None:
        """Prefetch weights such as a norm's gains, which are read only after the reduction."""
        if self.gpu.has(OVERLAP):
            for source, buffer in zip(self.program.sources, self.sources, strict=True):
                if not source.per_row:
                    with when(thread * _LINE < source.size):
                        ptx.prefetch(buffer, thread * _LINE)
            wait_for_inputs(self.gpu)

    def _evaluator(self, roots: Sequence[Formula], row: Value, result: Buffer) -> GpuEvaluator:
        readers = {
            number: reader(self.sources[number], row * source.size if source.per_row else 0)
            for number, source in enumerate(self.program.sources)
        }
        for x in in_order(roots):
            if x.op == RESULT:
                readers[RESULT.number] = reader(result, row * x.size)
        return GpuEvaluator(readers)


def reader(buffer: Buffer, start: Value) -> Reader:
    return lambda number: buffer[start + number]
