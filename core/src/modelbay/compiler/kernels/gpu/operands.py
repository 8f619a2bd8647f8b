"""What the two matrix kernels share: which rows a block takes, and how they enter and leave."""

from collections.abc import Callable, Sequence

import attrs

from modelbay.compiler.kernels.builder import Buffer, Value, let, minimum, select, when
from modelbay.compiler.kernels.forms import Product
from modelbay.compiler.kernels.gpu.functions import ACTIVATIONS
from modelbay.compiler.kernels.gpu.ir import load_vector, real, store
from modelbay.quantization.formats import GROUP, whole_groups
from modelbay.quantization.panels import PANEL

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
    expert: Value = 0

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

    @property
    def groups(self) -> int:
        return whole_groups(self.product.inputs)

    @property
    def panels(self) -> int:
        """Of one expert's matrix."""
        return whole_groups(self.product.outputs) * self.product.panels_at_once

    def first_record(self, batch: Batch, panel: Value) -> Value:
        return let((batch.expert * self.panels + panel) * self.groups)

    def inputs(self, row: Value, group: Value, run: Value) -> list[Value]:
        """The n-th four values of a group. Padding reads as zero."""
        width = self.product.inputs
        if width % GROUP == 0:
            return load_vector(self.x, row * (width // 4) + group * RUNS + run)
        columns = [let(group * GROUP + run * 4 + step) for step in range(4)]
        return [
            let(select(at < width, self.x[row * width + minimum(at, width - 1)], real(0)))
            for at in columns
        ]

    def finish(self, row: Value, column: Value, lane: Value, sums: Sequence[Value]) -> None:
        """Store one of the n-th 32 outputs, from its sum or from those of its gate and value."""
        product, output = self.product, let(column * PANEL + lane)
        with when(output < product.outputs):
            if product.biased:
                first = column * len(sums) * PANEL + lane
                sums = [total + self.bias[first + n * PANEL] for n, total in enumerate(sums)]
            value, at = let(sums[0]), let(row * product.outputs + output)
            if product.operation.activation:
                value = ACTIVATIONS[product.operation.activation](value)
            if product.operation.gated:
                value *= sums[1]
            store(self.out, at, value + self.residual[at] if product.residual else value)
