"""FP8 weights, with a scale for the tensor, for each row, or for each block."""

from collections.abc import Callable

import numpy as np

from modelbay.checkpoint.quantized.parts import damaged, take
from modelbay.checkpoint.tensors import FLOAT_DTYPES, Coding, StoredTensor
from modelbay.quantization.formats import E4M3, E5M2, GROUP, Quantized, whole_groups

FORMATS = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
_SCALES = ("weight_scale", "weight_scale_inv")
"""Despite the second's name, the codes are multiplied by either."""
_USUAL_BLOCK = 128


def join_float8(tensors: dict[str, StoredTensor], block: tuple[int, ...]) -> None:
    """Give each FP8 `weight` its scales."""
    weights = [n for n, t in tensors.items() if t.dtype in FORMATS and n.endswith(".weight")]
    for name in weights:
        layer = name.removesuffix("weight")
        if scale := next((layer + each for each in _SCALES if layer + each in tensors), None):
            zeros = tensors.pop(f"{layer}weight_zero_point", None)
            if zeros is not None and zeros.whole().any():
                raise damaged(name, "is FP8, but has a zero point")
            codes, scales = take(tensors, name, FORMATS), take(tensors, scale, FLOAT_DTYPES, None)
            tensors[name] = float8_matrix(codes, scales, block)


def float8_matrix(
    codes: StoredTensor, scales: StoredTensor | None, block: tuple[int, ...] = ()
) -> StoredTensor:
    given = (1, 1) if scales is None else scales.shape
    grid = (*given, 1, 1)[:2]
    sizes = [_block_size(codes.shape[axis], grid[axis], block[axis : axis + 1]) for axis in (0, 1)]
    if len(given) > 2 or not all(sizes) or (len(given) == 1 and 1 < sizes[0] < codes.shape[0]):
        raise damaged(codes.name, f"is {list(codes.shape)}, which scales {list(given)} do not fit")
    (height, width), table = sizes, _table(scales, grid)

    def read_codes(start: int, stop: int) -> Quantized:
        rows = np.array(codes.array()[start:stop])
        own = table()[np.arange(start, start + len(rows)) // height]
        return Quantized(FORMATS[codes.dtype], rows, own, width)

    fits = width % GROUP == 0 or grid[1] == 1
    coding = Coding(FORMATS[codes.dtype], width, read_codes) if fits else None
    dtype = "BF16" if scales is not None and scales.dtype == "BF16" else "F16"
    return StoredTensor(codes.name, codes.shape, dtype, lambda *r: read_codes(*r).values(), coding)


def _table(scales: StoredTensor | None, grid: tuple[int, ...]) -> Callable[[], np.ndarray]:
    return lambda: np.ones(grid, np.float32) if scales is None else scales.whole().reshape(grid)


def _block_size(length: int, count: int, declared: tuple[int, ...]) -> int:
    """The block size along an axis of `length` that has `count` scales; 0 if it is unclear."""
    if count in (1, length):
        return length // count
    guesses = {_USUAL_BLOCK, *([] if length % count else [length // count])}
    sizes = [size for size in declared or guesses if whole_groups(length, size) == count]
    return sizes[0] if len(sizes) == 1 else 0
