"""A matrix times many rows, as in prefill, where the arithmetic takes the time.

A block has 64 rows and two panels. For each group of inputs its threads unpack two records and
the rows' values into shared memory, and then multiply them there.
"""

import contextlib
from collections.abc import Callable, Iterator

from modelbay.compiler.kernels.builder import Value, let, minimum, when
from modelbay.compiler.kernels.gpu.decode import PARTS, QUADS, Run, Share
from modelbay.compiler.kernels.gpu.ir import (
    THREADS,
    barrier,
    ceil_div,
    dot,
    launch,
    load_vector,
    local,
    loop,
    shared,
    store,
    store_vector,
    unrolled,
    zeros,
)
from modelbay.compiler.kernels.gpu.operands import RUNS, TILE_ROWS, Batch, Operands
from modelbay.compiler.kernels.gpu.tensor_cores import TensorCores, operand_kinds
from modelbay.quantization.formats import GROUP
from modelbay.quantization.records import PANEL
from modelbay.target import Gpu

_AT_ONCE = THREADS // RUNS  # Rows whose values the threads fetch together.


def tiles(gpu: Gpu, operands: Operands, batches: Value, find: Callable[[Value], Batch]) -> None:
    product = operands.product
    kinds = operand_kinds(gpu, product.matrix)
    with launch(THREADS, ceil_div(operands.panels, 2), batches) as (thread, pair, number):
        tile = TensorCores(thread, product.matrix, kinds) if kinds else _PlainCores(thread)
        batch = find(number)
        with when(batch.count > 0):
            sources = local(TILE_ROWS // _AT_ONCE, "int32")
            with unrolled(TILE_ROWS // _AT_ONCE) as turn:
                store(sources, turn, batch.source_of(turn * _AT_ONCE + thread // RUNS))
            quad, run = let(thread % QUADS), let(thread // QUADS % RUNS)
            side = let(thread // (QUADS * RUNS))
            place = operands.place(batch, minimum(pair * 2 + side, operands.panels - 1))
            with loop(product.matrix.groups) as group:
                share = Share(gpu, operands.matrix, place, group, quad, let(run % PARTS))
                tile.put_weights(side, quad, run, share.run(let(run // PARTS)))
                with unrolled(TILE_ROWS // _AT_ONCE) as turn:
                    values = operands.inputs(sources[turn], group, thread % RUNS)
                    tile.put_inputs(let(turn * _AT_ONCE + thread // RUNS), thread % RUNS, values)
                barrier()
                tile.multiply()
                barrier()
            with tile.results() as (row, lane, sums), when(row < batch.count):
                target = let(batch.target(row))
                if product.operation.gated:
                    operands.finish(batch, target, pair, lane, sums)
                else:
                    for side, total in enumerate(sums):
                        operands.finish(batch, target, pair * 2 + side, lane, [total])


class _PlainCores:
    """In float32. A thread has the sums of four rows, for one quad of both panels."""

    def __init__(self, thread: Value) -> None:
        self._inputs, self._weights = shared(TILE_ROWS * GROUP), shared(GROUP * 2 * PANEL)
        self._sums = zeros(4 * 2 * 4)
        self._quad, self._first = let(thread % QUADS), let(thread // QUADS * 4)

    def put_weights(self, side: Value, quad: Value, run: Value, weights: Run) -> None:
        for step, values in enumerate(zip(*weights.weights(), strict=True)):
            store_vector(self._weights, ((run * 4 + step) * 2 + side) * QUADS + quad, values)

    def put_inputs(self, row: Value, run: Value, values: list[Value]) -> None:
        store_vector(self._inputs, row * RUNS + run, values)

    def multiply(self) -> None:
        with loop(RUNS) as run, unrolled(2) as side:
            at = let((run * 8 + side) * QUADS + self._quad)
            steps = [load_vector(self._weights, at + step * 2 * QUADS) for step in range(4)]
            with unrolled(4) as row:
                values = load_vector(self._inputs, (self._first + row) * RUNS + run)
                for output, weights in enumerate(zip(*steps, strict=True)):
                    place = (row * 2 + side) * 4 + output
                    store(self._sums, place, dot(weights, values, self._sums[place]))

    @contextlib.contextmanager
    def results(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        """A loop over the thread's (row, lane of a panel, sum in each of the two panels)."""
        with unrolled(4) as row, unrolled(4) as output:
            sums = [self._sums[(row * 2 + side) * 4 + output] for side in (0, 1)]
            yield let(self._first + row), let(self._quad * 4 + output), sums
