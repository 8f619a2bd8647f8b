"""A weight format's descriptor, from which packing, rounding and the kernels are all derived."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import attrs
import numpy as np

from modelbay.imports import register_dtypes
from modelbay.json_types import JsonObject

_FLOATS = {"float8_e4m3fn": 8, "float8_e5m2": 8, "float16": 16, "bfloat16": 16, "float32": 32}
_MOST_IN_BLOCK = 1024
_HADAMARD = (functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / 32**0.5).astype("f4")


def _numbers(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(float(np.float32(value)) for value in values)


def rotate_groups(rows: np.ndarray) -> np.ndarray:
    """Multiply each whole group of 32 columns by the orthonormal Hadamard matrix. Doing it twice
    restores the rows."""
    whole, result = rows.shape[1] // 32 * 32, rows.astype(np.float32)
    result[:, :whole] = (result[:, :whole].reshape(-1, 32) @ _HADAMARD).reshape(len(rows), whole)
    return result


@attrs.frozen(kw_only=True)
class Format:
    """How a matrix is stored: each `group` of consecutive weights in a row has codes and a scale.

    A weight is `code * scale`, `(code - zero) * scale`, `code * scale + minimum` or
    `table[code] * scale`. Codes are unsigned in the last two, and otherwise signed.
    """

    name: str
    bits: int
    """Bits per code: 2 to 8."""
    group: int = 32
    """16, or a multiple of 8 from 32 on. With 16 or a multiple of 32, a CPU multiplies in int8."""
    scales: Literal["float16", "float32", "e8m0"] = "float16"
    """The type of the scales and minimums; with `block`, of the block's. `e8m0` is a power of
    two."""
    zeros: bool = False
    """Whether each group has its own zero point."""
    minimums: bool = False
    """Whether each group has a minimum, which is added to its weights."""
    table: tuple[float, ...] = attrs.field(default=(), converter=_numbers)
    """The value of each code, for up to 4 bits. A CPU multiplies in int8 if the values are
    integers from -128 to 127, or such integers times one power of two."""
    block: int = 0
    """For two-level scales: the number of weights that share a block scale and a block minimum.
    These multiply the groups' scales and minimums, which are then integers of `scale_bits` bits."""
    scale_bits: int = 0
    signed_scales: bool = False
    """Whether the integer scales are signed. Integer minimums never are."""
    rotated: bool = False
    """For 8 bits in groups of 32: whether each whole group is multiplied by a Hadamard matrix
    before rounding. The activations get the same rotation, which spreads their outliers before they
    are rounded."""
    coarse_inputs: bool = False
    """With `rotated`: whether a CPU rounds the activations almost a bit more coarsely, so that
    eight products fit a 16-bit sum. AVX2 then needs little more than half the instructions."""
    floats: bool = False
    """Whether the codes are floats of the type `name`. The core defines all five such formats."""
    rounding: "Callable[[np.ndarray, Format], Quantized] | None" = attrs.field(
        default=None, eq=False, repr=False
    )
    """A function that quantizes float32 rows to this format. The default rounds to the nearest
    code, without searching for scales."""

    def __attrs_post_init__(self) -> None:
        if fault := next(self._faults(), None):
            raise ValueError(f"the format {self.name!r:.60} is not valid: {fault}")

    def _faults(self) -> Iterator[str]:
        sizes = (self.bits, self.group, self.block, self.scale_bits)
        flags = [self.zeros, self.minimums, self.signed_scales, self.floats]
        flags += [self.rotated, self.coarse_inputs]
        if any(type(n) is not int for n in sizes) or any(type(f) is not bool for f in flags):
            yield "sizes must be integers, and flags true or false"
        if not isinstance(self.name, str) or not re.fullmatch(r"\w{1,40}", self.name, re.ASCII):
            yield "a name has up to 40 letters, digits and underscores"
        if self.scales not in ("float16", "float32", "e8m0"):
            yield "scales are float16, float32 or e8m0"
        if self.floats:
            plain = not (self.zeros or self.minimums or self.table or self.block)
            usual = (_FLOATS.get(self.name), 32, "float32") == (self.bits, self.group, self.scales)
            if not plain or not usual:
                yield f"the only float formats are the core's: {', '.join(_FLOATS)}"
        elif not 2 <= self.bits <= 8:
            yield "codes have 2 to 8 bits"
        if self.group != 16 and (self.group % 8 or not 32 <= self.group <= 256):
            yield "a group has 16 weights, or a multiple of 8 from 32 to 256"
        if self.zeros + self.minimums + bool(self.table) > 1:
            yield "it can have only one of zeros, minimums and a table"
        if self.table and (self.bits > 4 or len(self.table) != 2**self.bits):
            yield "a table has a value for each code of 2 to 4 bits"
        if self.table and not 2**-6 <= float(np.abs(self.table).max()) <= 2**8:
            yield "a table holds numbers, the largest of a size from 1/64 to 256"
        simple = not (self.floats or self.zeros or self.minimums or self.block)
        if self.rotated and not (simple and (self.bits, self.group) == (8, 32)):
            yield "only signed integers of 8 bits, with one scale for 32, can be rotated"
        if self.coarse_inputs and not self.rotated:
            yield "only a rotated format can have coarse inputs"
        if self.scales == "e8m0" and (self.minimums or self.block):
            yield "e8m0 scales go with neither minimums nor blocks"
        if self.block or self.scale_bits or self.signed_scales:
            if not 0 < self.block <= _MOST_IN_BLOCK or self.block % math.lcm(self.group, 32):
                yield f"a block is a multiple of the group and of 32, up to {_MOST_IN_BLOCK}"
            if not 2 <= self.scale_bits <= 8:
                yield "the scales within a block have 2 to 8 bits"

    def __str__(self) -> str:
        return self.name

    @property
    def has_codes(self) -> bool:
        """Whether weights are stored as codes with scales, and not as plain floats."""
        return self.bits <= 8

    @property
    def is_float8(self) -> bool:
        return self.floats and self.bits == 8

    @property
    def offset(self) -> int:
        """What is added to a code to store it unsigned."""
        return 0 if self.floats or self.minimums or self.table else 2 ** (self.bits - 1)

    @property
    def code_range(self) -> tuple[int, int]:
        """The lowest and the highest integer code."""
        return -self.offset, 2**self.bits - 1 - self.offset

    @property
    def scale_range(self) -> tuple[int, int]:
        """The lowest and the highest integer scale within a block."""
        least = -(2 ** (self.scale_bits - 1)) if self.signed_scales else 0
        return least, least + 2**self.scale_bits - 1

    @functools.cached_property
    def table_unit(self) -> float | None:
        """The power of two that makes the table int8 values times that unit, if there is one."""
        for unit in (2.0**power for power in range(8, -14, -1)):
            levels = np.array(self.table) / unit
            if np.array_equal(levels, levels.round().clip(-128, 127)):
                return unit
        return None

    @property
    def integer_products(self) -> bool:
        """Whether a CPU multiplies the codes by int8 activations, and not floats by floats."""
        return not self.floats and (not self.table or self.table_unit is not None)

    @property
    def dtype(self) -> np.dtype:
        """The NumPy dtype of one weight or code."""
        if not self.floats:
            return np.dtype(np.int8 if self.offset else np.uint8)
        if self.name not in ("float16", "float32"):
            register_dtypes()
        return np.dtype(self.name)


@attrs.frozen(eq=False)
class Quantized:
    """Rows of a matrix, quantized to a format. Only the arrays that the format needs are set."""

    format: Format
    codes: np.ndarray
    """[rows, columns], in the format's dtype."""
    scales: np.ndarray | None = None
    """[rows, groups]. The last group may be short."""
    group: int = attrs.field(default=attrs.Factory(lambda self: self.format.group, takes_self=True))
    """Weights per scale: normally the format's group. Imported weights may have a multiple of it,
    or one group for a whole row."""
    zeros: np.ndarray | None = None
    minimums: np.ndarray | None = None
    block_scales: np.ndarray | None = None
    """[rows, blocks]"""
    block_minimums: np.ndarray | None = None
    exponents: np.ndarray | None = None
    """[rows]: the power of two that each row is multiplied by. The core sets it for rows that are
    too small or too large for the format."""

    def values(self) -> np.ndarray:
        """The dequantized weights, in float32."""
        format, codes = self.format, self.codes
        values = np.array(format.table, np.float32)[codes] if format.table else codes.astype("f4")

        def per_weight(part: np.ndarray, blocks: np.ndarray | None = None) -> np.ndarray:
            part = part.astype(np.float32)
            if blocks is not None:
                part *= blocks.repeat(format.block // self.group, axis=1)[:, : part.shape[1]]
            return part.repeat(min(self.group, codes.shape[1]), axis=1)[:, : codes.shape[1]]

        if self.zeros is not None:
            values -= per_weight(self.zeros)
        if self.scales is not None:
            values *= per_weight(self.scales, self.block_scales)
        if self.minimums is not None:
            values += per_weight(self.minimums, self.block_minimums)
        values = rotate_groups(values) if format.rotated else values
        return values if self.exponents is None else np.ldexp(values, self.exponents[:, None])

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays that are set, by name. The first axis of each is the rows."""
        fields = attrs.asdict(self, recurse=False)
        return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}

    def rows(self, chosen: slice | np.ndarray) -> Self:
        arrays: dict[str, Any] = {name: array[chosen] for name, array in self.arrays().items()}
        return attrs.evolve(self, **arrays)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the rows of `parts`, which must have the same format and group."""
        if len(parts) == 1:
            return parts[0]
        each = [part.arrays() for part in parts]
        if any("exponents" in arrays for arrays in each):
            each = [{"exponents": np.zeros(len(a["codes"]), np.int8)} | a for a in each]
        joined: dict[str, Any] = {n: np.concatenate([a[n] for a in each]) for n in each[0]}
        return attrs.evolve(parts[0], **joined)


def _as_format(value: Format | JsonObject) -> Format:
    return Format(**value) if isinstance(value, dict) else value


@attrs.frozen
class RowRange:
    """A number of consecutive rows of a matrix, and their format."""

    rows: int
    format: Format = attrs.field(converter=_as_format)
