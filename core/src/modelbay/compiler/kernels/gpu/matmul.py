"""Rows times a packed matrix, with bias, activation and residual fused in."""

from collections.abc import Callable

from modelbay.compiler.kernels.builder import (
    Value,
    arguments,
    branch,
    kernel,
    let,
    minimum,
    size_variable,
)
from modelbay.compiler.kernels.forms import Form, Product
from modelbay.compiler.kernels.gpu.ir import ceil_div, narrow
from modelbay.compiler.kernels.gpu.matvec import HEIGHT, matvec
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS, Batch, Operands
from modelbay.compiler.kernels.gpu.tiles import tiles
from modelbay.quantization.panels import PANEL, packed_shape
from modelbay.target import Gpu

FEW_ROWS = 16
"""Beyond this many, tiles are used."""


@kernel
def matmul(gpu: Gpu, product: Product) -> None:
    size, outputs, gated = size_variable("rows"), product.outputs, product.operation.gated
    shape = packed_shape(outputs * product.panels_at_once, product.inputs, product.format, gated)
    x, matrix, bias, residual, out = arguments(
        Form.PLAIN.spec("x", size, product.inputs),
        ("packed", shape, "uint32"),
        ("bias", (shape[0] * PANEL,), "float32") if product.biased else None,
        Form.PLAIN.spec("residual", size, outputs) if product.residual else None,
        Form.PLAIN.spec("out", size, outputs),
    )
    operands, rows = Operands(product, x, matrix, out, bias, residual), narrow(size)

    def batches(height: int) -> tuple[Value, Callable[[Value], Batch]]:
        def find(number: Value) -> Batch:
            first = let(number * height)
            count = let(minimum(height, rows - first))
            return Batch(count, lambda row: first + row, lambda row: first + row)

        return let(ceil_div(rows, height)), find

    branch(
        rows == 1,
        lambda: matvec(gpu, operands, 1, *batches(1)),
        lambda: branch(
            rows <= FEW_ROWS,
            lambda: matvec(gpu, operands, HEIGHT, *batches(HEIGHT)),
            lambda: tiles(gpu, operands, *batches(TILE_ROWS)),
        ),
    )
