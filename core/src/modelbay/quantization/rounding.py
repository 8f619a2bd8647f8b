"""Ways to choose the codes and the scales of float32 rows."""

from collections.abc import Callable

import attrs
import numpy as np

from modelbay.quantization.formats import Format, Quantized, in_groups

Rounding = Callable[[np.ndarray, Format], Quantized]


def round_nearest(rows: np.ndarray, format: Format) -> Quantized:
    """To the nearest of a group's evenly spaced values, for int3, int4 and int8."""
    groups = _columns_first(rows, format)
    low, high = groups.min(0), groups.max(0)
    limit = 2 ** (format.bits - 1)
    if format is Format.INT4:
        # The largest weight takes the code -8, whatever its sign, so that all 16 codes are used.
        scales = (np.where(-low >= high, low, high) / -limit).astype(np.float16)
    else:
        scales = (np.maximum(-low, high) / (limit - 1)).astype(np.float16)
    codes = groups / np.where(scales == 0, 1, scales).astype(np.float32)
    np.rint(codes, out=codes).clip(-limit, limit - 1, out=codes)
    return Quantized(_as_rows(codes, rows), scales, format.group)


@attrs.frozen
class MlcRounding:
    """MLC-LLM's codes, which depend on its rounding each step to the model's dtype."""

    dtype: Format

    def __call__(self, rows: np.ndarray, format: Format) -> Quantized:
        if format is Format.INT8:  # A plugin asked for it; MLC has no such form.
            return round_nearest(rows, format)
        largest = 2 ** (format.bits - 1) - 1
        groups = self._narrow(_columns_first(rows, format))
        scales = self._narrow(np.maximum(-groups.min(0), groups.max(0)) / largest)
        codes = self._narrow(self._narrow(groups / np.where(scales == 0, 1, scales)) + largest)
        codes = np.rint(codes, out=codes).clip(0, 2 * largest, out=codes) - largest
        stored = np.float16 if self.dtype is Format.FLOAT16 else np.float32
        return Quantized(_as_rows(codes, rows), np.abs(scales).astype(stored), format.group)

    def _narrow(self, values: np.ndarray) -> np.ndarray:
        return values.astype(self.dtype.dtype, copy=False).astype(np.float32, copy=False)


def float8_scale(largest: float, format: Format) -> float:
    """One scale for a whole tensor. As in MLC, e5m2 has the range to need none."""
    return max(largest / 448, 1 / (448 * 512)) if format is Format.E4M3 else 1.0


def round_float8(rows: np.ndarray, format: Format, scale: float) -> Quantized:
    limit, scales = 448 if format is Format.E4M3 else 57344, np.full((len(rows), 1), scale, "f4")
    return Quantized((rows / scales).clip(-limit, limit).astype(format.dtype), scales, len(rows[0]))


def _columns_first(rows: np.ndarray, format: Format) -> np.ndarray:
    # NumPy reduces along the first axis many times faster than along a short last one.
    return np.ascontiguousarray(in_groups(rows, format.group).transpose(2, 0, 1))


def _as_rows(codes: np.ndarray, like: np.ndarray) -> np.ndarray:
    return codes.astype(np.int8).transpose(1, 2, 0).reshape(len(like), -1)[:, : like.shape[1]]
