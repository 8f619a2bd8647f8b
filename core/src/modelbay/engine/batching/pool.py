"""A reference-counted allocator of pages or slots, with an LRU cache of the published ones."""

import collections


class BlockPool:
    """The pages of one cache group, or the slots, as numbered blocks.

    A block that is *published* under a key never changes, so sequences may share it. It stays
    cached after its last release, until it is evicted.
    """

    def __init__(self, count: int, idle_limit: int) -> None:
        self.count, self._idle_limit = count, idle_limit
        self.touched = 0
        """How many blocks have ever been allocated. The others take no memory on a CPU."""
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        # The published blocks that nobody holds, least recently used first.
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def allocate(self) -> int:
        """Take a free block, or else evict a cached one. `available` must not be 0."""
        if not self._free and self.touched < self.count:
            self._free.append(self.touched)
            self.touched += 1
        if not self._free:
            self.unpublish(next(iter(self._idle)))
        block = self._free.pop()
        self._holders[block] = 1
        return block

    def acquire(self, key: bytes) -> int:
        """Take a reference to the block that is published under `key`."""
        block = self._by_key[key]
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        del self._holders[block]
        if block not in self._keys:
            self._free.append(block)
            return
        self._idle[block] = None
        if len(self._idle) > self._idle_limit:
            self.unpublish(next(iter(self._idle)))

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def is_published(self, block: int) -> bool:
        return block in self._keys

    def publish(self, block: int, key: bytes) -> None:
        """Let `key` find this block. If another block already has that key, it stays and counts as
        recently used."""
        known = self._by_key.setdefault(key, block)
        self._keys[known] = key
        if known in self._idle:
            self._idle.move_to_end(known)

    def unpublish(self, block: int) -> None:
        if (key := self._keys.pop(block, None)) is not None:
            del self._by_key[key]
        if block in self._idle:
            del self._idle[block]
            self._free.append(block)

    def unpublish_all(self) -> None:
        for block in list(self._keys):
            self.unpublish(block)

    def forget(self, key: bytes) -> None:
        if key in self._by_key:
            self.unpublish(self._by_key[key])
