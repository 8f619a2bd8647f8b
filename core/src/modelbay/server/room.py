"""The memory that a model needs, and the memory that one holds."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from modelbay.system import resources

_WORKER_BYTES = 256 << 20


class Need(NamedTuple):
    """What a worker says before it loads its weights."""

    device: str
    weight_bytes: int
    free_on_gpu: int | None

    @property
    def comfortable_bytes(self) -> int:
        """With room for a KV cache of a useful size. Idle models go for this, busy ones do not."""
        return self.weight_bytes * 3 // 2 + _WORKER_BYTES


MakeRoom = Callable[[Need], Awaitable[bool]]
"""Returns whether it unloaded a model, so that the worker should measure and ask again."""


class Holding(NamedTuple):
    """What a worker says once it has loaded them."""

    device: str
    quantization: str
    weight_bytes: int
    state_bytes: int

    def bytes(self, resident: int) -> int:
        """On a CPU, the state takes memory only as it is written."""
        if self.device == "cpu":
            return max(resident, self.weight_bytes)
        return self.weight_bytes + self.state_bytes


def free_on_cpu(holdings: Iterable[Holding | None]) -> int:
    """Weights are mapped files, which the system counts as free although every step reads them."""
    mapped = sum(each.weight_bytes for each in holdings if each and each.device == "cpu")
    return resources.free_shared_memory() - mapped
