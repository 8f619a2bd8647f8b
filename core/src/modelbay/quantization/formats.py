"""How one matrix is stored."""

import enum

import attrs
import numpy as np

GROUP = 32
"""Neighbouring weights of a row that share a scale."""


class Format(enum.StrEnum):
    INT4 = "int4"
    INT8 = "int8"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def bits(self) -> int:
        return int(self.removeprefix("int").removeprefix("float"))

    @property
    def is_integer(self) -> bool:
        return self.startswith("int")

    @property
    def group_bytes(self) -> int:
        """The size of one group, with its float16 scale if it has one."""
        return GROUP * self.bits // 8 + (2 if self.is_integer else 0)


@attrs.frozen(eq=False)
class Quantized:
    """Rows as `codes * scales`: int8 [rows, groups, GROUP] and float16 [rows, groups]."""

    codes: np.ndarray
    scales: np.ndarray

    def values(self) -> np.ndarray:
        return (self.codes * self.scales[..., None].astype(np.float32)).reshape(len(self.codes), -1)


def whole_groups(count: int) -> int:
    return -(-count // GROUP)


def in_groups(rows: np.ndarray) -> np.ndarray:
    """[rows, columns] as [rows, groups, GROUP], padded with zeros."""
    if missing := -rows.shape[1] % GROUP:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    return rows.reshape(len(rows), -1, GROUP)


def quantize(rows: np.ndarray, format: Format) -> Quantized:
    """Round float32 rows to the nearest of a group's evenly spaced values."""
    # NumPy reduces along the first axis many times faster than along a short last one.
    groups = np.ascontiguousarray(in_groups(rows).transpose(2, 0, 1))
    low, high = groups.min(0), groups.max(0)
    limit = 2 ** (format.bits - 1)
    if format is Format.INT4:
        # The largest weight takes the code -8, whatever its sign, so that all 16 codes are used.
        scales = (np.where(-low >= high, low, high) / -limit).astype(np.float16)
    else:
        scales = (np.maximum(-low, high) / (limit - 1)).astype(np.float16)
    codes = groups / np.where(scales == 0, 1, scales).astype(np.float32)
    np.rint(codes, out=codes).clip(-limit, limit - 1, out=codes)
    return Quantized(codes.astype(np.int8).transpose(1, 2, 0), scales)
