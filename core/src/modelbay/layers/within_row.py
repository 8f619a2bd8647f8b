"""Maths within each token's row. The compiler fuses it into the neighbouring kernels."""

from collections.abc import Callable

import tvm_ffi
from tvm.relax.frontend.nn import Tensor

from modelbay.layers.batch import Batch
from modelbay.layers.formula import Formula, argument, as_formula
from modelbay.layers.operations import Rowwise, emit, fixed_shape, has_rows_of
from modelbay.plugin import Rope


def rowwise(function: Callable[..., Formula], x: Tensor, *others: Tensor) -> Tensor:
    """`function` of each row of `x` and of `others`: [tokens, ...] to [tokens, ...].

    It is given each tensor as a `Formula`: without the first axis if the tensor has the rows of
    `x`, and whole if it is the same for every token, as a `Parameter` is. Most operators of `op`
    are fused just as well; this adds indexing, `@`, `top_k` and `gather`.

        unit = rowwise(lambda row: row / (row * row).sum(keepdims=True).sqrt(), x)
    """
    tensors = (x, *others)
    per_row = tuple(tensor is x or has_rows_of(tensor, x) for tensor in tensors)
    arguments = [
        argument(number, fixed_shape(tensor, skip=varies))
        for number, (tensor, varies) in enumerate(zip(tensors, per_row, strict=True))
    ]
    result = as_formula(function(*arguments))
    return emit(Rowwise(result, per_row), tensors, [x.shape[0], *result.shape])


def top_k(scores: Tensor, count: int) -> Tensor:
    """float32 [tokens, ..., n] to the int32 indices [tokens, ..., count] of the largest scores."""
    return rowwise(lambda row: row.top_k(count), scores).astype("int32")


def gather(values: Tensor, indices: Tensor) -> Tensor:
    """[tokens, ..., n] and int32 [tokens, ..., count] to the values at those indices."""
    return rowwise(Formula.gather, values, indices)


def rotate(x: Tensor, rope: Rope | None, batch: Batch) -> Tensor:
    """Apply rotary position embedding to [tokens, heads, size], keeping that shape.

    The first `rope.dims` values of each head are rotated. Without a `rope`, `x` is returned as is.
    """
    if rope is None:
        return x
    angles = batch.angles(rope)
    if x.ndim < 2 or not tvm_ffi.structural_equal(x.shape[0], angles.shape[0]):
        raise ValueError(f"rotate takes [tokens, heads, size], but got {x}")
    if rope.dims > x.shape[-1]:
        raise ValueError(f"rotate cannot turn {rope.dims} values of a head of {x.shape[-1]}")
    dims, half = rope.dims, rope.dims // 2

    def turn(heads: Formula, angles: Formula) -> Formula:
        cos, sin, outer = angles[:half], angles[half:], heads.shape[:-1]
        if rope.interleaved:
            pairs = heads[..., :dims].reshape(*outer, half, 2)
            a, b = pairs[..., 0], pairs[..., 1]
            turned = Formula.concat(
                [(a * cos - b * sin)[..., None], (b * cos + a * sin)[..., None]]
            )
            parts = [turned.reshape(*outer, dims)]
        else:
            a, b = heads[..., :half], heads[..., half:dims]
            parts = [a * cos - b * sin, b * cos + a * sin]
        return Formula.concat([*parts, heads[..., dims:]] if dims < heads.shape[-1] else parts)

    return rowwise(turn, x, angles)
