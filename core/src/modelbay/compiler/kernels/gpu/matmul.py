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
from modelbay.target import Gpu

FEW_ROWS = 16
"""Beyond this many, tiles are used."""


@kernel
def matmul(gpu: Gpu, product: Product) -> None:
    """If the matrix is a stack, it has one for each head, and a row holds every head's inputs."""
    size, packing = size_variable("rows"), product.matrix
    heads = packing.stack
    x, matrix, bias, residual, *low_rank, out = arguments(
        Form.PLAIN.spec("x", size, heads * packing.inputs),
        *product.matrix_specs(),
        Form.PLAIN.spec("residual", size, heads * packing.outputs) if product.residual else None,
        *product.low_rank_specs(size),
        Form.PLAIN.spec("out", size, heads * packing.outputs),
    )
    operands, rows = Operands(product, x, matrix, out, bias, residual, low_rank), narrow(size)

    def batches(height: int) -> tuple[Value, Callable[[Value], Batch]]:
        def find(number: Value) -> Batch:
            first, head = let(number // heads * height), let(number % heads) if heads > 1 else 0

            def place(row: Value) -> Value:
                return (first + row) * heads + head

            return Batch(let(minimum(height, rows - first)), place, place, head)

        return let(ceil_div(rows, height) * heads), find

    branch(
        rows == 1,
        lambda: matvec(gpu, operands, 1, *batches(1)),
        lambda: branch(
            rows <= FEW_ROWS,
            lambda: matvec(gpu, operands, HEIGHT, *batches(HEIGHT)),
            lambda: tiles(gpu, operands, *batches(TILE_ROWS)),
        ),
    )
