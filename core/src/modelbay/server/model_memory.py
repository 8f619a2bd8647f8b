"""The memory that a model needs before it loads, and the memory that it uses once loaded."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from modelbay.system import resources

_WORKER_BYTES = 256 << 20


class MemoryNeed(NamedTuple):
    """What a worker asks for before it loads its weights."""

    device: str
    weight_bytes: int
    free_on_gpu: int | None

    @property
    def comfortable_bytes(self) -> int:
        """The weights plus room for a useful KV cache. Idle models are unloaded to reach this size;
        busy ones only if the weights themselves do not fit."""
        return self.weight_bytes * 3 // 2 + _WORKER_BYTES


MakeRoom = Callable[[MemoryNeed], Awaitable[bool]]
"""Unloads at most one model, and returns whether it did. If so, the worker asks again."""


class MemoryUse(NamedTuple):
    """What a worker reports once it has loaded its weights."""

    device: str
    quantization: str
    weight_bytes: int
    state_bytes: int

    def bytes(self, resident: int) -> int:
        """The memory in use, given the worker's `resident` size. On a CPU, the KV cache and other
        state take memory only as they are written."""
        if self.device == "cpu":
            return max(resident, self.weight_bytes)
        return self.weight_bytes + self.state_bytes


def free_on_cpu(uses: Iterable[MemoryUse | None]) -> int:
    """The free RAM, less the loaded models' weights. Those are mapped files, which the system
    counts as free although every step reads them."""
    mapped = sum(each.weight_bytes for each in uses if each and each.device == "cpu")
    return resources.free_shared_memory() - mapped
