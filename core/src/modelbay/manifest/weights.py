"""A model's parameters, and the forms in which a library reads them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from modelbay.manifest.formats import RowRange

CUT_UNIT = 32
"""Packed weights can be cut between columns only at multiples of this."""


@attrs.frozen
class Cut:
    """What a shard holds of a parameter: some runs of rows, and one of columns or all."""

    rows: Sequence[Sequence[int]]
    columns: Sequence[int] | None


def _as_cut(value: Any) -> Cut | None:
    return Cut(**value) if isinstance(value, dict) else value


def _as_ranges(values: Iterable[Any]) -> tuple[RowRange, ...]:
    return tuple(RowRange(**value) if isinstance(value, dict) else value for value in values)


@attrs.frozen(kw_only=True)
class ParameterInfo:
    """One of the model's parameters, before quantization."""

    names: list[str]
    """More than one if layers share it."""
    shape: list[int]
    role: str | None
    """Set for a matrix that can be quantized."""
    cut: Cut | None = attrs.field(default=None, converter=_as_cut)
    """Set for a shard's part of the parameter with these names."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@attrs.frozen(kw_only=True)
class Weight:
    """A parameter in the form that the library reads."""

    parameter: str
    layout: Literal["panels", "plain", "bias", "order"]
    """A packed matrix; the parameter as it is; a `bias`, which is in the order of its matrix's
    panels; or an `order`, the input that each of its matrix's columns belongs to."""
    gated: bool = False
    stack: int = 1
    chosen: int = 1
    """Of a `stack` of experts or heads, how many a token uses."""
    ranges: tuple[RowRange, ...] = attrs.field(default=(), converter=_as_ranges)
    """For `panels`, this and the next two are as in `quantization.panels.Packing`."""
    inputs: int = 0
    first_input: int = 0
    input_words: int | None = attrs.field(default=None, eq=False, repr=False)
    """Set if a kernel that is given this matrix multiplies its first argument by it: the words in
    an int8 record of that argument, or 0 if it holds floats. Calibration reads it there.
    It depends on the device, and one file of weights serves all devices, so it is in no key."""
    shape: list[int]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def share_used(self, tokens: int) -> float:
        """How much of it a step of so many tokens reads, if experts are chosen evenly."""
        return 1 - (1 - self.chosen / self.stack) ** tokens
