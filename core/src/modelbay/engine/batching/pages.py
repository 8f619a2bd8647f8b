"""Who holds which page of the KV cache, and which full pages can be used again."""

from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.budget import pages_for
from modelbay.target import PAGE


class PagePool:
    """A full page never changes, so sequences that begin alike share it."""

    def __init__(self, count: int, idle_limit: int, recurrent: bool = False) -> None:
        self.count, self._idle_limit, self._recurrent = count, idle_limit, recurrent
        self._free = list(reversed(range(count)))  # A stack, so that few pages are ever touched.
        self._holders = [0] * count
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: dict[int, None] = {}  # Cached and held by nobody, the oldest first.

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def reuse(self, sequence: Sequence, limit: int) -> None:
        """Give a sequence without pages the cached ones for at most its first `limit` tokens."""
        keys = sequence.page_keys
        while (len(keys) + 1) * PAGE <= limit and (key := sequence.next_page_key()) in self._by_key:
            keys.append(key)
        while sequence.cut_at_or_before(len(keys) * PAGE) < len(keys) * PAGE:
            keys.pop()
        sequence.pages, sequence.computed = [self._by_key[key] for key in keys], len(keys) * PAGE
        for page in sequence.pages:
            self._idle.pop(page, None)
            self._holders[page] += 1

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Make room for `tokens` in all, if there are enough pages."""
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            if not self._free:
                self._evict()
            page = self._free.pop()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def roll_back(self, sequence: Sequence, tokens: int) -> None:
        """Forget what was computed past `tokens`. A recurrent state goes back to a full page."""
        if tokens < sequence.computed:
            sequence.computed = tokens // PAGE * PAGE if self._recurrent else tokens

    def publish(self, sequence: Sequence) -> None:
        """Offer the pages that the sequence has filled to later ones."""
        while self._idle_limit and (len(sequence.page_keys) + 1) * PAGE <= sequence.computed:
            page, key = sequence.pages[len(sequence.page_keys)], sequence.next_page_key()
            sequence.page_keys.append(key)
            if self._by_key.setdefault(key, page) == page:
                self._keys[page] = key

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages):  # A prefix's end is the first to be evicted.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        sequence.pages, sequence.page_keys, sequence.computed = [], [], 0
        while len(self._idle) > self._idle_limit:
            self._evict()

    def _evict(self) -> None:
        page = next(iter(self._idle))
        del self._idle[page], self._by_key[self._keys.pop(page)]
        self._free.append(page)
