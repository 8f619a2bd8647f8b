"""What the compiler tells the runtime about a library, so that a warm start builds no model."""

import itertools
import math
from typing import Any, Self

import attrs
import numpy as np

from modelbay.manifest.weights import CUT_UNIT as CUT_UNIT
from modelbay.manifest.weights import Cut as Cut
from modelbay.manifest.weights import ParameterInfo as ParameterInfo
from modelbay.manifest.weights import Weight as Weight

SUM_SHARDS, JOIN_SHARDS = "shards.sum", "shards.join"
"""The functions that a shard's library calls, and its worker supplies."""


def share_of(size: int, rank: int, count: int) -> tuple[int, int]:
    """The run of `size` outputs or inputs that falls to a shard."""
    units = -(-size // CUT_UNIT)
    start, stop = (min(units * each // count * CUT_UNIT, size) for each in (rank, rank + 1))
    return start, stop


def splits_evenly(heads: int, kv_heads: int, count: int) -> bool:
    """Whether `count` shards can have equally many query heads, each with their keys."""
    return heads % count == 0 and (kv_heads % count == 0 or count % kv_heads == 0)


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
