"""What the compiler tells the runtime about a library, so that a warm start builds no model."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np

SUM_SHARDS, JOIN_SHARDS = "shards.sum", "shards.join"
"""The functions that a shard's library calls, and its worker supplies."""
CUT_UNIT = 32
"""Packed weights can be cut between columns only at multiples of this."""


def share_of(size: int, rank: int, count: int) -> tuple[int, int]:
    """The run of `size` outputs or inputs that falls to a shard."""
    units = -(-size // CUT_UNIT)
    start, stop = (min(units * each // count * CUT_UNIT, size) for each in (rank, rank + 1))
    return start, stop


def splits_evenly(heads: int, kv_heads: int, count: int) -> bool:
    """Whether `count` shards can have equally many query heads, each with their keys."""
    return heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)


@attrs.frozen
class Cut:
    """What a shard holds of a parameter: some runs of rows, and one of columns or all."""

    rows: Sequence[Sequence[int]]
    columns: Sequence[int] | None


def _as_cut(value: Any) -> Cut | None:
    return Cut(**value) if isinstance(value, dict) else value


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
    layout: str
    """The format of panels; `plain`; `bias`, which is in the order of its matrix's panels; or
    `order`, the input that each of its matrix's columns belongs to."""
    gated: bool = False
    stack: int = 1
    chosen: int = 1
    """Of a `stack` of experts, how many a token uses."""
    shape: list[int]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def share_used(self, tokens: int) -> float:
        """How much of it a step of so many tokens reads, if experts are chosen evenly."""
        return 1 - (1 - self.chosen / self.stack) ** tokens


@attrs.frozen(kw_only=True)
class Call:
    """A function of the library. It takes its main arguments, then `inputs`, then `weights`."""

    function: str
    inputs: list[dict[str, Any]]
    """What the runtime supplies for each step; each has a `kind`."""
    weights: list[int]
    """Indices into the manifest's weights."""


@attrs.frozen(kw_only=True)
class Manifest:
    plugin: str
    quantization: str = ""
    """Set by whoever uses the library: quantizations with one layout share it."""
    target: str
    parameters: list[ParameterInfo]
    weights: list[Weight]
    embed: Call | None
    """A stage of a pipeline may lack it, or `finish` and `head`."""
    blocks: list[Call]
    finish: Call | None
    head: Call | None
    picture: Call | None
    picture_inputs: dict[str, str]
    """The dtype of each of the picture function's main arguments."""

    @property
    def weight_offsets(self) -> list[int]:
        """Where each weight starts in the weights' file. Kernels need 64-byte alignment."""
        sizes = (-(-weight.nbytes // 64) * 64 for weight in self.weights)
        return list(itertools.accumulate(sizes, initial=0))[:-1]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def page_bytes(self) -> int:
        """One page of the KV cache, in all layers together."""
        pages = (need for call in self.blocks for need in call.inputs if need["kind"] == "pages")
        return sum(math.prod(page["shape"]) * np.dtype(page["dtype"]).itemsize for page in pages)

    @property
    def recurrent(self) -> bool:
        return any(need.get("recurrent") for call in self.blocks for need in call.inputs)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        calls = ("embed", "finish", "head", "picture")
        nested: dict[str, Any] = {name: data[name] and Call(**data[name]) for name in calls} | {
            "parameters": [ParameterInfo(**entry) for entry in data["parameters"]],
            "weights": [Weight(**entry) for entry in data["weights"]],
            "blocks": [Call(**entry) for entry in data["blocks"]],
        }
        return cls(**{**data, **nested})
