"""What a model keeps of a sequence between steps."""

import math
from collections.abc import Sequence

import attrs
import numpy as np


@attrs.frozen
class _State:
    shape: tuple[int, ...]
    """Of one page or slot."""
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@attrs.frozen
class PagedState(_State):
    """Something of each token, such as one layer's keys and values."""

    window: int | None
    """Pages that lie wholly before the last so many tokens are not read again."""


@attrs.frozen
class SlotState(_State):
    """Something of the whole sequence, such as a scan's state."""


@attrs.frozen
class CacheGroup:
    """The paged states with one window. They share a page table."""

    window: int | None
    page_bytes: int


@attrs.frozen
class StateSize:
    """Of a model on any target."""

    cached: Sequence[tuple[int | None, int]]
    """Each window, and how many keys' and values' numbers its layers keep of a token."""
    slot_bytes: int

    def cache_bytes(self, tokens: int, dtype: str) -> int:
        numbers = sum(min(tokens, window or tokens) * each for window, each in self.cached)
        return numbers * np.dtype(dtype).itemsize
