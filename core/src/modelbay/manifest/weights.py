"""A model's parameters, and the forms in which a library reads them."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs
import numpy as np

from modelbay.json_types import JsonObject
from modelbay.manifest.formats import RowRange

CUT_UNIT = 32
"""Packed weights can be cut between columns only at multiples of this."""


@attrs.frozen
class Cut:
    """The part of a parameter that a shard holds: ranges of rows, and one range of columns or
    `None` for all."""

    rows: Sequence[Sequence[int]]
    columns: Sequence[int] | None


def _as_cut(value: Cut | JsonObject | None) -> Cut | None:
    return Cut(**value) if isinstance(value, dict) else value


def _as_ranges(values: Iterable[RowRange | JsonObject]) -> tuple[RowRange, ...]:
    return tuple(RowRange(**value) if isinstance(value, dict) else value for value in values)


@attrs.frozen(kw_only=True)
class ParameterInfo:
    """One of the model's parameters, before quantization."""

    names: list[str]
    """There are several names if layers share the parameter."""
    shape: list[int]
    role: str | None
    """Set for a matrix that can be quantized."""
    cut: Cut | None = attrs.field(default=None, converter=_as_cut)
    """Set if this is only a shard's part of the parameter."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@attrs.frozen(kw_only=True)
class Weight:
    """A parameter in the form that the library reads."""

    parameter: str
    layout: Literal["panels", "plain", "bias", "order"]
    """`panels` is a packed matrix, and `plain` the parameter as it is. A `bias` is in the order of
    its matrix's panels. An `order` gives the input that each column of a reordered matrix reads."""
    gated: bool = False
    stack: int = 1
    chosen: int = 1
    """How many of the `stack` of experts or heads each token uses."""
    ranges: tuple[RowRange, ...] = attrs.field(default=(), converter=_as_ranges)
    """For `panels`: `ranges`, `inputs` and `first_input` are as in
    `quantization.panels.Packing`."""
    inputs: int = 0
    first_input: int = 0
    input_words: int | None = attrs.field(default=None, eq=False, repr=False)
    """Set if the matrix's kernel multiplies its first argument by it: the words in one int8 record
    of that argument, or 0 if it holds floats. Calibration needs this to read the activations.

    It depends on the device, while one weights file serves all devices, so no cache key has it.
    """
    shape: list[int]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def share_used(self, tokens: int) -> float:
        """The expected fraction that a step of `tokens` reads, if experts are chosen uniformly."""
        return 1 - (1 - self.chosen / self.stack) ** tokens
