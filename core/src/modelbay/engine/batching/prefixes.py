"""Prefix cache lookups: how much of a sequence is cached, or is about to be computed.

A page's key is a hash of all tokens up to its end, which is called a *boundary*. To resume at a
boundary, a sequence needs every earlier page of the full-attention groups, the pages within each
sliding window, and the slot with the recurrent state. The last two form a *snapshot*, and are kept
only at a few boundaries.
"""

import collections
from collections.abc import Iterator

import attrs

from modelbay.engine.batching.pool import BlockPool
from modelbay.engine.batching.sequence import Sequence
from modelbay.target import PAGE

_REMEMBERED_KEYS = 1 << 14


@attrs.frozen
class PageGroup:
    """The pages of the layers that have the same sliding window, or full attention."""

    pool: BlockPool
    window: int | None

    def first_page(self, position: int) -> int:
        """The first page that the token at `position` attends to."""
        return 0 if self.window is None else max(position - self.window + 1, 0) // PAGE


class PrefixIndex:
    def __init__(self, groups: list[PageGroup], slots: BlockPool) -> None:
        self._groups, self._slots = groups, slots
        self.needs_snapshots = bool(slots.count) or any(group.window for group in groups)
        self.computing: dict[bytes, Sequence] = {}
        """The keys of the prompt pages that are yet to be computed, and the sequence that will."""
        self._seen: collections.OrderedDict[bytes, None] = collections.OrderedDict()

    def cached_length(self, sequence: Sequence, limit: int) -> int:
        """The last boundary up to `limit` at which the sequence can resume from the cache."""
        pages = limit // PAGE
        for group in self._groups:
            if group.window is None:
                missing = (n for n in range(pages) if sequence.page_key(n) not in group.pool)
                pages = next(missing, pages)
        boundaries = _boundaries(sequence, pages * PAGE)
        return next((each for each, _ in boundaries if self._has_snapshot(sequence, each)), 0)

    def computing_length(self, sequence: Sequence, limit: int) -> int:
        """The last boundary up to `limit` that a running sequence is about to compute."""
        return next((at for at, key in _boundaries(sequence, limit) if key in self.computing), 0)

    def seen_length(self, sequence: Sequence, limit: int) -> int:
        """The last boundary up to `limit` that an earlier sequence has computed, cached or not."""
        return next((at for at, key in _boundaries(sequence, limit) if key in self._seen), 0)

    def note_computed(self, sequence: Sequence, key: bytes) -> None:
        if self.computing.get(key) is sequence:
            del self.computing[key]
        if self.needs_snapshots:
            self._seen[key] = None
            self._seen.move_to_end(key)
            if len(self._seen) > _REMEMBERED_KEYS:
                self._seen.popitem(last=False)

    def _has_snapshot(self, sequence: Sequence, boundary: int) -> bool:
        if self._slots.count and sequence.key_at(boundary) not in self._slots:
            return False
        return all(
            sequence.page_key(number) in group.pool
            for group in self._groups
            if group.window
            for number in reversed(range(group.first_page(boundary), boundary // PAGE))
        )


def _boundaries(sequence: Sequence, limit: int) -> Iterator[tuple[int, bytes]]:
    """The boundaries up to `limit` with their keys, last first."""
    while limit := sequence.boundary_before(limit):
        yield limit, sequence.key_at(limit)
        limit -= PAGE
