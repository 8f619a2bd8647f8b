"""Activations times a packed matrix, with bias, activation and residual fused in.

This module chooses the implementation by the number of rows: `few_rows` or `many_rows` on tensor
cores, and otherwise `matvec` or `tiles`. FP8 arithmetic is in `tiles` too.
"""

import functools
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
from modelbay.compiler.kernels.gpu.few_rows import few_rows
from modelbay.compiler.kernels.gpu.fragments import TILE
from modelbay.compiler.kernels.gpu.ir import ceil_div, narrow
from modelbay.compiler.kernels.gpu.many_rows import many_rows
from modelbay.compiler.kernels.gpu.matvec import HEIGHT, matvec
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS, Operands, RowTile, RowTiles
from modelbay.compiler.kernels.gpu.rows import GpuRows, form_for
from modelbay.compiler.kernels.gpu.tiles import multiplies_in_float8, tiles
from modelbay.target import Gpu

FEW_ROWS = 32
"""With more rows than this, the prefill kernel is used."""


@kernel
def matmul(gpu: Gpu, product: Product) -> None:
    """If the matrix is a stack of one per head, the input is plain and has every head's inputs."""
    size, packing = size_variable("rows"), product.matrix
    heads, form = packing.stack, form_for(gpu, packing)
    given = Form.PLAIN if heads > 1 else form
    x, matrix, bias, residual, *low_rank, out = arguments(
        given.spec("x", size, heads * packing.inputs),
        *product.matrix_specs(),
        Form.PLAIN.spec("residual", size, heads * packing.outputs) if product.residual else None,
        *product.low_rank_specs(size),
        product.form.spec("out", size, heads * packing.outputs),
    )
    rows, results = narrow(size), GpuRows(out, packing.outputs, product.form)
    inputs = GpuRows(x, packing.inputs, given).as_form(form, rows * heads)
    operands = Operands(product, inputs, matrix, results, bias, residual, low_rank)

    def batches(height: int) -> RowTiles:
        def find(number: Value) -> RowTile:
            first, head = let(number // heads * height), let(number % heads) if heads > 1 else 0

            def place(row: Value) -> Value:
                return (first + row) * heads + head

            return RowTile(let(minimum(height, rows - first)), place, place, head)

        return RowTiles(let(ceil_div(rows, height) * heads), find)

    def few(height: int) -> Callable[[], None]:
        return lambda: multiply_few(gpu, operands, height, batches(height))

    fewest, more = (1, HEIGHT) if form is Form.PLAIN else (TILE, 2 * TILE)

    def many() -> None:
        multiply_many(gpu, operands, batches(TILE_ROWS))

    branch(
        rows <= fewest, few(fewest), functools.partial(branch, rows <= FEW_ROWS, few(more), many)
    )


def multiply_few(gpu: Gpu, operands: Operands, height: int, batches: RowTiles) -> None:
    """Emit the decode kernel, for tiles of up to `height` rows."""
    if operands.x.form is Form.PLAIN:
        matvec(gpu, operands, height, batches)
    else:
        few_rows(gpu, operands, max(height, TILE), batches)


def multiply_many(gpu: Gpu, operands: Operands, batches: RowTiles) -> None:
    """Emit the prefill kernel, for tiles of up to `TILE_ROWS` rows."""
    if operands.x.form is Form.PLAIN or multiplies_in_float8(operands.product):
        tiles(gpu, operands, batches)
    else:
        many_rows(gpu, operands, batches)
