"""Validates what a plugin's rounding function returns, since kernels check nothing."""

from typing import Any

import numpy as np

from modelbay.quantization.formats import Format, Quantized, whole_groups
from modelbay.quantization.records import from_e8m0, to_e8m0


def conformed(rows: object, format: Format, shape: tuple[int, ...]) -> Quantized:
    """`rows` in the format's own dtypes. A `ValueError` says what was expected instead."""
    if not isinstance(rows, Quantized) or rows.format != format or rows.group != format.group:
        raise ValueError("a Quantized with the format and the group that it was given")
    given, groups = rows.arrays(), (shape[0], whole_groups(shape[1], format.group))
    arrays: dict[str, Any] = {}

    def take(name: str, size: tuple[int, ...]) -> np.ndarray:
        if (values := given.pop(name, None)) is None or values.shape != size:
            raise ValueError(f"{name} of the shape {list(size)}")
        return values

    def integers(name: str, size: tuple[int, ...], least: int, most: int) -> None:
        values = take(name, size)
        if not np.array_equal(values, np.rint(values).clip(least, most)):
            raise ValueError(f"whole {name} from {least} to {most}")
        arrays[name] = values.astype(np.int8 if least < 0 else np.uint8)

    def floats(name: str, size: tuple[int, ...]) -> None:
        arrays[name] = values = take(name, size).astype(format.scales.replace("e8m0", "float32"))
        if not np.isfinite(values).all():
            raise ValueError(f"{name} that are finite in {format.scales}")
        if format.scales == "e8m0" and np.abs(from_e8m0(to_e8m0(values)) - values).max() > 2e-38:
            raise ValueError("scales that are powers of two")

    integers("codes", shape, *format.code_range)
    if format.zeros:
        integers("zeros", groups, *format.code_range)
    for name in ("scales", "minimums")[: 1 + format.minimums]:
        if format.block:
            limits = format.scale_range if name == "scales" else (0, 2**format.scale_bits - 1)
            integers(name, groups, *limits)
            floats(f"block_{name}", (shape[0], whole_groups(shape[1], format.block)))
        else:
            floats(name, groups)
    if given:
        raise ValueError(f"no {next(iter(given))}")
    return Quantized(format, **arrays)
