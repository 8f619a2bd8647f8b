"""The state that a model keeps for a sequence between steps: KV pages and recurrent slots."""

import math
from collections.abc import Sequence

import attrs
import numpy as np


@attrs.frozen
class _State:
    shape: tuple[int, ...]
    """The shape of one page or slot."""
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@attrs.frozen
class PagedState(_State):
    """State for each token, kept in pages, such as one layer's keys and values."""

    window: int | None
    """The sliding window. Pages wholly before the last `window` tokens are not read again."""


@attrs.frozen
class SlotState(_State):
    """State of a fixed size for each sequence, kept in a slot, such as a scan's."""


@attrs.frozen
class CacheGroup:
    """The paged states with one window. They share a page table."""

    window: int | None
    page_bytes: int


@attrs.frozen
class StateSize:
    """The size of a model's state, before any target pads it."""

    cached: Sequence[tuple[int | None, int]]
    """For each window, the number of key and value elements that its layers cache per token."""
    slot_bytes: int

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        numbers = sum(min(tokens, window or tokens) * each for window, each in self.cached)
        return numbers * np.dtype(dtype).itemsize
