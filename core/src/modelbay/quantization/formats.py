"""How one matrix is stored: as floats, or as codes with a scale for each group of a row."""

import enum
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

GROUP = 32
"""Neighbouring weights of a row that the kernels take together."""


class Format(enum.StrEnum):
    INT3 = "int3"
    INT4 = "int4"
    INT4_ZEROS = "int4_zeros"
    """Each group has its own code for zero, as in AWQ and GPTQ."""
    INT8 = "int8"
    E4M3 = "float8_e4m3fn"
    E5M2 = "float8_e5m2"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"

    @property
    def bits(self) -> int:
        return int(self.lstrip("bfloatin").partition("_")[0])

    @property
    def has_codes(self) -> bool:
        return self.bits <= 8

    @property
    def is_float8(self) -> bool:
        return self in (Format.E4M3, Format.E5M2)

    @property
    def integer_products(self) -> bool:
        """Whether a CPU multiplies the codes by int8 activations, and not floats by floats."""
        return self in (Format.INT4, Format.INT4_ZEROS, Format.INT8)

    @property
    def dtype(self) -> np.dtype:
        """Of one weight or code, in NumPy."""
        if self.startswith("int"):
            return np.dtype(np.int8)
        if self.is_float8 or self is Format.BFLOAT16:
            import ml_dtypes  # noqa: F401  (teaches NumPy these; it takes a second)
        return np.dtype(self.value)

    @property
    def group(self) -> int:
        """How many weights share a scale when modelbay does the rounding."""
        return 40 if self is Format.INT3 else GROUP


@attrs.frozen(eq=False)
class Quantized:
    """Rows as `(codes - zeros) * scales`.

    `codes` is [rows, columns] in the format's dtype; integers are signed, such as -8 to 7. The
    others are [rows, groups]. `group` is 40 for int3. Otherwise it is a multiple of `GROUP`, or
    covers the whole row. Only int4_zeros has `zeros`.
    """

    codes: np.ndarray
    scales: np.ndarray
    group: int = GROUP
    zeros: np.ndarray | None = None

    def values(self) -> np.ndarray:
        values = in_groups(self.codes, self.group).astype(np.float32)
        if self.zeros is not None:
            values -= self.zeros[..., None]
        values *= self.scales[..., None].astype(np.float32)
        return values.reshape(len(values), -1)[:, : self.codes.shape[1]]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, whose groups are alike."""
        if len(parts) == 1:
            return parts[0]
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.scales for part in parts]),
            parts[0].group,
            np.concatenate(zeros) if zeros else None,
        )


def whole_groups(count: int, group: int = GROUP) -> int:
    return -(-count // group)


def in_groups(rows: np.ndarray, group: int = GROUP) -> np.ndarray:
    """[rows, columns] as [rows, groups, group], padded with zeros."""
    if missing := -rows.shape[1] % group:
        rows = np.concatenate([rows, np.zeros((len(rows), missing), rows.dtype)], axis=1)
    return rows.reshape(len(rows), -1, group)
