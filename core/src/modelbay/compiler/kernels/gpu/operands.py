"""What the GPU's matmul kernels share: their operands, the tiling of rows, and the epilogue."""

from collections.abc import Callable, Sequence

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, minimum, when
from modelbay.compiler.kernels.forms import Product
from modelbay.compiler.kernels.gpu.decode import row_factor
from modelbay.compiler.kernels.gpu.functions import FUNCTIONS, finite
from modelbay.compiler.kernels.gpu.ir import both, local, store, unrolled
from modelbay.compiler.kernels.gpu.low_rank import add_low_rank
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.compiler.kernels.packed import PanelPlace
from modelbay.compiler.kernels.program import evaluate
from modelbay.quantization.formats import GROUP
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL

TILE_ROWS = 64
RUNS = GROUP // 4
"""Runs of four inputs in a group."""


@attrs.frozen(eq=False)
class RowTile:
    """Rows that one block multiplies by the same matrix."""

    count: Value
    source: Callable[[Value], Value]
    """Maps a row of the tile to its row in the input."""
    target: Callable[[Value], Value]
    """Maps a row of the tile to its row in the output."""
    matrix: Value = 0
    """The expert's or head's index in the stack."""

    def source_of(self, row: Value) -> Value:
        """Like `source`, but rows past the end repeat the last one, and are never stored."""
        return self.source(minimum(row, self.count - 1))


@attrs.frozen(eq=False)
class RowTiles:
    """All the row tiles of one launch. `find(n)` emits the code that locates the n-th."""

    count: Value
    find: Callable[[Value], RowTile]
    routed: bool = False
    """Whether `find` reads what an earlier kernel wrote, as with the experts' routing."""


@attrs.frozen(eq=False)
class Operands:
    """The tensors of one matmul."""

    product: Product
    x: GpuRows
    matrix: Buffer
    out: GpuRows
    bias: Buffer = None
    residual: Buffer = None
    low_rank: Sequence[Buffer] = ()

    @property
    def packing(self) -> Packing:
        return self.product.matrix

    @property
    def panels(self) -> int:
        """The number of panels in one matrix of the stack."""
        return self.packing.columns * self.packing.sides

    def place(self, batch: RowTile, panel: Value) -> PanelPlace:
        if not self.packing.gated:
            return PanelPlace(self.packing, batch.matrix, let(panel), 0)
        return PanelPlace(self.packing, batch.matrix, let(panel // 2), let(panel % 2))


class OutputLane:
    """The epilogue for one output: lane `lane` of the panels in `column`.

    The constructor loads what is the same for every row: the exponents and the bias.
    """

    def __init__(self, operands: Operands, batch: RowTile, column: Value, lane: Value) -> None:
        self._operands, self._batch, packing = operands, batch, operands.packing
        self._number, last = let(column * PANEL + lane), let(minimum(column, packing.columns - 1))
        places = [PanelPlace(packing, batch.matrix, last, side) for side in range(packing.sides)]
        self._factors = [let(row_factor(operands.matrix, place, lane)) for place in places]
        biased = places if operands.product.biased else []
        self._biases = [let(operands.bias[place.number * PANEL + lane]) for place in biased]

    def finish(
        self, first: Value, sums_of: Callable[[Value], Sequence[Value]], rows: int = 1
    ) -> None:
        """Run the epilogue for `rows` rows of the tile from `first` on, and store the results.

        `sums_of(n)` is the n-th row's sum, or its gate's and its value's. All loads come before the
        stores, so that they are in flight together.
        """
        batch, out, values = self._batch, self._operands.out, local(rows)
        with unrolled(rows) as n:
            row = let(batch.target(minimum(first + n, batch.count - 1)))
            store(values, n, self._value(row, sums_of(n)))
        with unrolled(rows) as n, when(both(first + n < batch.count, self._number < out.padded)):
            out.store(let(batch.target(first + n)), self._number, values[n])

    def _value(self, row: Value, sums: Sequence[Value]) -> Value:
        operands, outputs = self._operands, self._operands.packing.outputs
        product, output = operands.product, let(minimum(self._number, outputs - 1))
        totals = [let(total * factor) for total, factor in zip(sums, self._factors, strict=True)]
        if product.biased:
            totals = [let(total + bias) for total, bias in zip(totals, self._biases, strict=True)]
        if product.low_rank:
            totals = add_low_rank(product, operands.low_rank, row, output, totals)
        value = evaluate(product.operation.formula, totals, FUNCTIONS, finite)
        return value + operands.residual[row * outputs + output] if product.residual else value
