"""State for a few sequences that are run without a scheduler."""

from collections.abc import Sequence

from modelbay.manifest import Manifest
from modelbay.runtime.step import Capacity, Chunk
from modelbay.target import PAGE


class Reservation:
    """Each of `sequences` has its own room for `length` tokens, and nothing is ever freed."""

    def __init__(self, manifest: Manifest, sequences: int, length: int) -> None:
        self._pages_each = -(-length // PAGE)
        self.capacity = Capacity([self._pages_each * sequences])

    def chunk(self, sequence: int, ids: Sequence[int], start: int, stop: int) -> Chunk:
        """A range of a sequence's `ids`, all earlier ones of which have been run."""
        pages = range(sequence * self._pages_each, (sequence + 1) * self._pages_each)
        return Chunk(ids[start:stop], start, len(ids), [pages])
