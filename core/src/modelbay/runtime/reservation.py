"""Fixed KV pages and slots for a few sequences that run without a scheduler."""

from collections.abc import Sequence

from modelbay.manifest import Manifest
from modelbay.runtime.step import Capacity, Chunk
from modelbay.target import PAGE


class Reservation:
    """Gives each of `sequences` its own state for `length` tokens. Nothing is ever freed."""

    def __init__(self, manifest: Manifest, sequences: int, length: int) -> None:
        self._pages_each, self._manifest = -(-length // PAGE), manifest
        pages = [self._pages_each * sequences] * len(manifest.windows)
        self.capacity = Capacity(pages, sequences if manifest.slot_bytes else 0)

    def chunk(self, sequence: int, ids: Sequence[int], start: int, stop: int) -> Chunk:
        """The chunk for `ids[start:stop]` of a sequence whose earlier ids have been run."""
        pages = range(sequence * self._pages_each, (sequence + 1) * self._pages_each)
        recurrent = bool(self.capacity.slots)
        return Chunk(
            ids[start:stop],
            start,
            len(ids),
            [pages] * len(self.capacity.pages),
            slot=sequence if recurrent and start else None,
            saves={stop: sequence} if recurrent else {},
            spans=[(start, stop)] if self._manifest.whole_sequences else (),
        )
