"""What the two matrix kernels share: which rows a block takes, and how they enter and leave."""

from collections.abc import Callable, Sequence

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, minimum, select, when
from modelbay.compiler.kernels.forms import Product
from modelbay.compiler.kernels.gpu.decode import row_factor
from modelbay.compiler.kernels.gpu.functions import FUNCTIONS, finite
from modelbay.compiler.kernels.gpu.ir import load_vector, real, store
from modelbay.compiler.kernels.gpu.low_rank import add_low_rank
from modelbay.compiler.kernels.packed import PanelPlace
from modelbay.compiler.kernels.program import evaluate
from modelbay.quantization.formats import GROUP
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL

TILE_ROWS = 64
RUNS = GROUP // 4
"""Runs of four inputs in a group."""


@attrs.frozen(eq=False)
class Batch:
    """Rows that one block multiplies by the same matrix."""

    count: Value
    source: Callable[[Value], Value]
    """Where its n-th row lies among the inputs."""
    target: Callable[[Value], Value]
    matrix: Value = 0
    """Of the stack: an expert's or a head's."""

    def source_of(self, row: Value) -> Value:
        """Past the end it repeats the last row, whose results are then not stored."""
        return self.source(minimum(row, self.count - 1))


@attrs.frozen(eq=False)
class Operands:
    product: Product
    x: Buffer
    matrix: Buffer
    out: Buffer
    bias: Buffer = None
    residual: Buffer = None
    low_rank: Sequence[Buffer] = ()

    @property
    def packing(self) -> Packing:
        return self.product.matrix

    @property
    def panels(self) -> int:
        """Of one matrix of the stack."""
        return self.packing.columns * self.packing.sides

    def place(self, batch: Batch, panel: Value) -> PanelPlace:
        if not self.packing.gated:
            return PanelPlace(self.packing, batch.matrix, let(panel), 0)
        return PanelPlace(self.packing, batch.matrix, let(panel // 2), let(panel % 2))

    def inputs(self, row: Value, group: Value, run: Value) -> list[Value]:
        """The n-th four values of a group. Padding reads as zero."""
        width = self.packing.inputs
        if width % GROUP == 0:
            return load_vector(self.x, row * (width // 4) + group * RUNS + run)
        columns = [let(group * GROUP + run * 4 + step) for step in range(4)]
        return [
            let(select(at < width, self.x[row * width + minimum(at, width - 1)], real(0)))
            for at in columns
        ]

    def finish(
        self, batch: Batch, row: Value, column: Value, lane: Value, sums: Sequence[Value]
    ) -> None:
        """Store an output of a row among the results, from its sum or its gate's and value's."""
        product, outputs, output = self.product, self.packing.outputs, let(column * PANEL + lane)
        with when(output < outputs):
            totals = []
            for side, total in enumerate(sums):
                place = PanelPlace(self.packing, batch.matrix, column, side)
                total *= row_factor(self.matrix, place, lane)
                if product.biased:
                    total += self.bias[place.number * PANEL + lane]
                totals.append(let(total))
            if product.low_rank:
                totals = add_low_rank(product, self.low_rank, row, output, totals)
            value = evaluate(product.operation.formula, totals, FUNCTIONS, finite)
            at = let(row * outputs + output)
            store(self.out, at, value + self.residual[at] if product.residual else value)
