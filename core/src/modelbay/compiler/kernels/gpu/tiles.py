"""A matrix times many rows in float32 or FP8. This is prefill, bound by arithmetic.

A block has 64 rows and two panels. For each group of inputs, its threads unpack two weight records
and the rows' values into shared memory, and then multiply them from there.
"""

import contextlib
from collections.abc import Iterator

from modelbay.compiler.kernels.builder import Value, let, minimum, when
from modelbay.compiler.kernels.forms import Product
from modelbay.compiler.kernels.gpu.decode import PARTS, QUADS, ThreadShare, WeightPatch
from modelbay.compiler.kernels.gpu.float8 import Float8Tile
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
from modelbay.compiler.kernels.gpu.operands import RUNS, TILE_ROWS, Operands, OutputLane, RowTiles
from modelbay.quantization.formats import E4M3, E5M2, GROUP
from modelbay.quantization.records import PANEL
from modelbay.target import Gpu

_AT_ONCE = THREADS // RUNS  # Rows whose values the threads fetch together.


def multiplies_in_float8(product: Product) -> bool:
    return product.float8_arithmetic and product.matrix.formats in ([E4M3], [E5M2])


def tiles(gpu: Gpu, operands: Operands, batches: RowTiles) -> None:
    product, pairs = operands.product, ceil_div(operands.panels, 2)
    with launch(THREADS, pairs, batches.count) as (thread, pair, number):
        format, in_float8 = product.matrix.formats[0], multiplies_in_float8(product)
        tile = Float8Tile(thread, format) if in_float8 else _Float32Tile(thread)
        batch = batches.find(number)
        with when(batch.count > 0):
            sources = local(TILE_ROWS // _AT_ONCE, "int32")
            with unrolled(TILE_ROWS // _AT_ONCE) as turn:
                store(sources, turn, batch.source_of(turn * _AT_ONCE + thread // RUNS))
            quad, run = let(thread % QUADS), let(thread // QUADS % RUNS)
            side = let(thread // (QUADS * RUNS))
            place = operands.place(batch, minimum(pair * 2 + side, operands.panels - 1))
            with loop(product.matrix.groups) as group:
                share = ThreadShare(gpu, operands.matrix, place, group, quad, let(run % PARTS))
                tile.put_weights(side, quad, run, share.run(let(run // PARTS)))
                with unrolled(TILE_ROWS // _AT_ONCE) as turn:
                    values = operands.x.four(sources[turn], group, thread % RUNS)
                    tile.put_inputs(let(turn * _AT_ONCE + thread // RUNS), thread % RUNS, values)
                barrier()
                tile.multiply()
                barrier()
            with tile.results() as (row, lane, sums), when(row < batch.count):
                if product.operation.gated:
                    OutputLane(operands, batch, pair, lane).finish(row, lambda _: sums)
                else:
                    OutputLane(operands, batch, pair * 2, lane).finish(row, lambda _: sums[:1])
                    OutputLane(operands, batch, pair * 2 + 1, lane).finish(row, lambda _: sums[1:])


class _Float32Tile:
    """A block's tile in float32. Each thread accumulates four rows by one quad of both panels."""

    def __init__(self, thread: Value) -> None:
        self._inputs, self._weights = shared(TILE_ROWS * GROUP), shared(GROUP * 2 * PANEL)
        self._sums = zeros(4 * 2 * 4)
        self._quad, self._first = let(thread % QUADS), let(thread // QUADS * 4)

    def put_weights(self, side: Value, quad: Value, run: Value, weights: WeightPatch) -> None:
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
