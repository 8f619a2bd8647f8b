"""Ways to choose the codes and the scales of float32 rows."""

from collections.abc import Callable

import attrs
import numpy as np

from modelbay.quantization.formats import (
    E4M3,
    FLOAT16,
    Format,
    Quantized,
    in_groups,
    rotate_groups,
)

Rounding = Callable[[np.ndarray, Format], Quantized]


def round_as_declared(rows: np.ndarray, format: Format) -> Quantized:
    return (format.rounding or round_nearest)(rows, format)


def round_nearest(rows: np.ndarray, format: Format) -> Quantized:
    """Round to any format with integer codes, without a search. Each group's scale spans its
    weights, and each weight takes the nearest code."""
    groups = columns_first(rows, format)
    low, high = groups.min(0), groups.max(0)
    least, most = format.code_range
    arrays: dict[str, np.ndarray] = {}

    def stored(name: str, exact: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
        """Store the groups' scales or minimums in the format's type; return the stored values."""
        if not format.block:
            arrays[name] = _as_scales(exact, format)
            return arrays[name].astype(np.float32)
        arrays[name], arrays[f"block_{name}"], values = _on_two_levels(exact, format, limits)
        return values

    if format.minimums:
        # Within a block the minimums have one sign, so none is above zero.
        low = np.minimum(low, 0) if format.block else low
        low = stored("minimums", low, (0, 2**format.scale_bits - 1))
        groups, exact = groups - low, np.maximum(high - low, 0) / most
    elif format.zeros:
        low = np.minimum(low, 0)
        exact = (np.maximum(high, 0) - low) / (most - least)
    else:
        exact = _scales_around_zero(low, high, format)
    scales = stored("scales", exact, format.scale_range if format.block else (0, 0))
    divisors = np.where(scales == 0, 1, scales)
    codes = groups / divisors
    if format.zeros:
        arrays["zeros"] = np.rint(least - low / divisors).clip(least, most).astype(np.int8)
        codes += arrays["zeros"]
    if format.table:
        order = np.argsort(format.table)
        levels = np.array(format.table, np.float32)[order]
        codes = order[np.searchsorted((levels[1:] + levels[:-1]) / 2, codes)]
    else:
        np.rint(codes, out=codes).clip(least, most, out=codes)
    return Quantized(format, as_rows(codes, rows, format), group=format.group, **arrays)


def _scales_around_zero(low: np.ndarray, high: np.ndarray, format: Format) -> np.ndarray:
    """The groups' scales for a format without zero points or minimums."""
    least, most = (min(format.table), max(format.table)) if format.table else format.code_range
    has_sign = format.scales != "e8m0" and (format.signed_scales or not format.block)
    if has_sign and format.bits < 8:
        # The largest weight takes the largest code, whatever its sign, so that all codes are used.
        return largest_of(low, high) / (least if -least >= most else most)
    return np.maximum(-low, high) / (min(-least, most) if least < 0 < most else most - least)


def largest_of(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whichever of `low` and `high` has the larger magnitude, with its sign."""
    return np.where(-low >= high, low, high)


def _as_scales(exact: np.ndarray, format: Format) -> np.ndarray:
    if format.scales != "e8m0":
        return exact.astype(format.scales)
    fraction, exponent = np.frexp(exact)  # Rounded up, so that no weight is clipped.
    return np.where(exact < 2.0**-126, 0, np.ldexp(np.float32(1), exponent - (fraction == 0.5)))


def _on_two_levels(
    exact: np.ndarray, format: Format, limits: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two-level scales: an integer for each group, a float for each block, and their products."""
    blocks = in_groups(exact, format.block // format.group)
    outer = _as_scales(largest_of(blocks.min(2), blocks.max(2)) / limits[1], format)
    each = outer.astype(np.float32).repeat(blocks.shape[2], axis=1)[:, : exact.shape[1]]
    ratios = exact / np.where(each == 0, 1, each)
    # Rounded away from zero, so that no weight is clipped.
    inner = np.copysign(np.ceil(np.abs(ratios)), ratios).clip(*limits)
    return inner.astype(np.int8 if limits[0] else np.uint8), outer, inner * each


@attrs.frozen
class MlcRounding:
    """Reproduces MLC-LLM's codes, by rounding each intermediate to the model's dtype as it does."""

    dtype: Format

    def __call__(self, rows: np.ndarray, format: Format) -> Quantized:
        if format.bits == 8:  # A plugin asked for 8 bits, which MLC does not have.
            return round_nearest(rows, format)
        largest = 2 ** (format.bits - 1) - 1
        groups = self._narrow(columns_first(rows, format))
        scales = self._narrow(np.maximum(-groups.min(0), groups.max(0)) / largest)
        codes = self._narrow(self._narrow(groups / np.where(scales == 0, 1, scales)) + largest)
        codes = np.rint(codes, out=codes).clip(0, 2 * largest, out=codes) - largest
        stored = np.float16 if self.dtype == FLOAT16 else np.float32
        return Quantized(format, as_rows(codes, rows, format), np.abs(scales).astype(stored))

    def _narrow(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype.dtype, copy=False).astype(np.float32, copy=False)


def float8_limit(format: Format) -> int:
    return 448 if format == E4M3 else 57344


def float8_scale(largest: float, format: Format) -> float:
    """One scale for a whole tensor. As in MLC, e5m2 has the range to need none."""
    return max(largest / 448, 1 / (448 * 512)) if format == E4M3 else 1.0


def round_float8(rows: np.ndarray, format: Format, scale: float) -> Quantized:
    """Round with the tensor's `scale`. A row that it would clip, or make mostly subnormal, gets its
    own scale."""
    limit, sizes = float8_limit(format), np.abs(rows).max(axis=1, keepdims=True)
    floor = 2.0**-4 if format == E4M3 else 2.0**-12
    own = (sizes > 0) & ((sizes / scale < floor) | (sizes / scale > limit * 1.001))
    scales = np.where(own, sizes / limit, scale).astype(np.float32).clip(2.0**-126)
    codes = (rows / scales).clip(-limit, limit).astype(format.dtype)
    return Quantized(format, codes, scales, rows.shape[1])


def columns_first(rows: np.ndarray, format: Format) -> np.ndarray:
    """The weights as [index in the group, row, group], rotated if the format is."""
    rows = rotate_groups(rows) if format.rotated else rows
    # NumPy reduces along the first axis many times faster than along a short last one.
    return np.ascontiguousarray(in_groups(rows, format.group).transpose(2, 0, 1))


def as_rows(codes: np.ndarray, like: np.ndarray, format: Format) -> np.ndarray:
    """Undo the transposition of `columns_first`, giving codes in the shape of `like`."""
    rows = codes.astype(format.dtype).transpose(1, 2, 0)
    return rows.reshape(len(like), -1)[:, : like.shape[1]]
