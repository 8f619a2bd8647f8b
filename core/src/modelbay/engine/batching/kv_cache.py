"""The KV cache pages and recurrent-state slots of each sequence, from admission to release.

Each chunk goes through three calls. `reserve` allocates its pages and slots. `advance` returns
where it reads and writes. `commit`, after the step has succeeded, publishes its state to the prefix
cache and frees what the sequence no longer needs.

`prefixes.py` explains boundaries and snapshots.
"""

import attrs

from modelbay.engine.batching.pool import BlockPool
from modelbay.engine.batching.prefixes import PageGroup, PrefixIndex
from modelbay.engine.batching.sequence import ChunkState, Sequence
from modelbay.loading.budget import REWRITTEN_TOKENS, Budget, pages_for
from modelbay.runtime.step import NO_PAGE, PageCopy
from modelbay.target import PAGE


@attrs.define(eq=False)
class _Allocation:
    """What one running sequence holds."""

    pages: list[list[int]]
    """The page table for each cache group."""
    committed: int
    """How many tokens have come back from the model without an error."""
    states: dict[int, int] = attrs.field(factory=dict)
    """Maps a number of tokens to the slot with the recurrent state after them. It holds the current
    state, future snapshots, and the state before any draft tokens."""
    spare_slots: list[int] = attrs.field(factory=list)
    """Slots reserved for the next chunk."""
    branch_points: set[int] = attrs.field(factory=set)
    """The boundaries where other sequences are expected to resume, so snapshots are kept there."""
    recent_snapshots: list[int] = attrs.field(factory=list)
    """The boundaries of its newest snapshots, which are kept in case the sequence ends soon."""
    forks: list[tuple[range, ChunkState]] = attrs.field(factory=list)
    """The forks in flight, each with the page-table indices of its private pages."""


class KVCacheManager:
    """Allocates pages and slots to sequences, and shares them through the prefix cache."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._caching = budget, budget.caches_prefixes
        sizes = zip(budget.capacity.pages, budget.idle.pages, budget.windows, strict=True)
        self.groups = [PageGroup(BlockPool(count, idle), window) for count, idle, window in sizes]
        self.slots = BlockPool(budget.capacity.slots, budget.idle.slots)
        self._prefixes = PrefixIndex(self.groups, self.slots)
        self._allocations: dict[Sequence, _Allocation] = {}
        self._replaceable: set[bytes] = set()
        """The keys of recent snapshots that no other sequence wants, which newer ones evict."""

    def metrics(self) -> dict[str, int]:
        pages = [group.pool for group in self.groups]
        sizes = (*self._budget.page_bytes, self._budget.slot_bytes)
        pools = list(zip((*pages, self.slots), sizes, strict=True))
        return {
            "kv_pages": sum(pool.count for pool in pages),
            "kv_pages_in_use": sum(pool.in_use for pool in pages),
            "state_slots": self.slots.count,
            "state_slots_in_use": self.slots.in_use,
            "state_bytes_in_use": sum(pool.in_use * size for pool, size in pools),
            "state_bytes_cached": sum(pool.cached * size for pool, size in pools),
            "state_bytes_peak": sum(pool.touched * size for pool, size in pools),
        }

    def clear(self) -> None:
        """Empty the prefix cache."""
        for pool in (self.slots, *(group.pool for group in self.groups)):
            pool.unpublish_all()

    def prefix_being_computed(
        self, sequence: Sequence, limit: int
    ) -> tuple[bytes, Sequence] | None:
        """If a running sequence is about to cache a longer prefix of this one than is cached now,
        return that prefix's key and that sequence. It will keep a snapshot there."""
        if not self._caching:
            return None
        boundary = self._prefixes.computing_length(sequence, limit)
        if not boundary or boundary <= self._prefixes.cached_length(sequence, limit):
            return None
        leader = self._prefixes.computing[key := sequence.key_at(boundary)]
        self._allocations[leader].branch_points.add(boundary)
        return key, leader

    def is_computing(self, key: bytes) -> bool:
        return key in self._prefixes.computing

    def admit(self, sequence: Sequence, limit: int, ahead: int) -> bool:
        """Start a sequence from its longest cached prefix of at most `limit` tokens.

        Returns false if memory is short. A sliding-window group must have pages for the next
        `ahead` tokens, and any other group for the whole sequence.
        """
        start = self._prefixes.cached_length(sequence, limit) if self._caching else 0
        allocation = self._allocations[sequence] = _Allocation([], start)
        for group in self.groups:
            first = group.first_page(start)
            keys = map(sequence.page_key, range(first, start // PAGE))
            allocation.pages.append([NO_PAGE] * first + [group.pool.acquire(key) for key in keys])
        if start and self.slots.count:
            allocation.states[start] = self.slots.acquire(key := sequence.key_at(start))
            self._replaceable.discard(key)
        sequence.computed, length = start, len(sequence.tokens)
        if not self.reserve(sequence, sequence.cut_at_or_after(min(start + ahead, length))):
            self.release(sequence)
            return False
        if self._caching:
            for number in range(start // PAGE, length // PAGE):
                self._prefixes.computing.setdefault(sequence.page_key(number), sequence)
            # Snapshots are for a repeat of this prompt, for a chat's next turn, and for a third
            # prompt with the prefix that this one shares with an earlier one.
            points = (
                length - 1,
                length - REWRITTEN_TOKENS,
                self._prefixes.seen_length(sequence, limit),
            )
            allocation.branch_points = {sequence.boundary_before(point) for point in points}
        return True

    def reserve(self, sequence: Sequence, stop: int, guessed: int = 0) -> bool:
        """Allocate for a chunk that ends at `stop` and whose last `guessed` tokens are drafts.
        Returns false if memory is short."""
        allocation, whole = self._allocations[sequence], max(stop, len(sequence.tokens))
        missing = [
            pages_for(stop if group.window else whole) - len(pages)
            for group, pages in zip(self.groups, allocation.pages, strict=True)
        ]
        if any(n > group.pool.available for n, group in zip(missing, self.groups, strict=True)):
            return False
        if self.slots.count and not self._reserve_slots(sequence, allocation, stop, stop - guessed):
            return False
        for count, group, pages in zip(missing, self.groups, allocation.pages, strict=True):
            if count > 0:
                pages += [group.pool.allocate() for _ in range(count)]
        return True

    def fork(self, sequence: Sequence, stop: int) -> ChunkState | None:
        """Allocate for another branch of drafts beside a reserved chunk; `None` if memory is short.
        A fork has a private copy of each page that it writes, and saves no recurrent state."""
        allocation, start = self._allocations[sequence], sequence.computed
        own = range(start // PAGE, pages_for(stop))
        # The chunk must not write over the slot that the fork reads.
        slots = max(2 - len(allocation.spare_slots), 0) if self.slots.count else 0
        if slots > self.slots.available or any(len(own) > g.pool.available for g in self.groups):
            return None
        allocation.spare_slots += [self.slots.allocate() for _ in range(slots)]
        tables, copies = [], []
        for number, (group, pages) in enumerate(zip(self.groups, allocation.pages, strict=True)):
            tables.append([*pages[: own.start], *(group.pool.allocate() for _ in own)])
            if start % PAGE:
                copies.append(PageCopy(number, pages[own.start], tables[-1][own.start]))
        allocation.forks.append(
            (own, ChunkState(tables, allocation.states.get(start), {}, tuple(copies)))
        )
        return allocation.forks[-1][1]

    def join(self, sequence: Sequence, right: ChunkState | None = None) -> bool:
        """Free the forks. Returns whether the sequence has adopted the pages of `right`, the
        accepted fork. A recurrent model cannot, since a fork saves no state."""
        allocation, adopts = self._allocations[sequence], right is not None and not self.slots.count
        for own, fork in allocation.forks:
            for group, pages, forked in zip(self.groups, allocation.pages, fork.pages, strict=True):
                for number in own:
                    freed = forked[number]
                    if adopts and fork is right:
                        freed, pages[number] = pages[number], freed
                    group.pool.release(freed)
        allocation.forks = []
        return adopts

    def advance(self, sequence: Sequence, stop: int, guessed: int = 0) -> ChunkState:
        """Count a reserved chunk as computed, and return its page tables and slots.

        This is safe before the step has run, because steps take effect in order.
        """
        allocation, start = self._allocations[sequence], sequence.computed
        sequence.computed = stop
        if not self.slots.count:
            return ChunkState(allocation.pages, None, {})
        slot, required = allocation.states.get(start), _required_saves(start, stop, stop - guessed)
        if len(allocation.spare_slots) < len(required):
            allocation.spare_slots.append(allocation.states.pop(start))
        saves = {position: allocation.spare_slots.pop() for position in required}
        if self._caching:
            for boundary in sorted({sequence.boundary_before(stop), *allocation.branch_points}):
                if start < boundary < stop and boundary not in saves and self.slots.available:
                    saves[boundary] = self.slots.allocate()
        allocation.states |= saves
        return ChunkState(allocation.pages, slot, saves)

    def roll_back(self, sequence: Sequence, right: int) -> None:
        """Discard the rejected draft tokens, those after the first `right` tokens.

        A recurrent state goes back to before the accepted drafts too, so the next chunk recomputes
        them.
        """
        if right >= sequence.computed:
            return
        states = self._allocations[sequence].states
        for position in [position for position in states if position > right]:
            self.slots.release(states.pop(position))
        sequence.computed = max(states) if self.slots.count else right

    def commit(self, sequence: Sequence, stop: int) -> None:
        """Confirm the state up to `stop`, less whatever was rolled back. Publish its full pages,
        and free old slots and the pages that have left their window."""
        allocation, stop = self._allocations[sequence], min(stop, sequence.computed)
        before, allocation.committed = allocation.committed, stop
        if self._caching:
            for number in range(before // PAGE, stop // PAGE):
                self._publish(sequence, allocation, (number + 1) * PAGE)
        for position in [position for position in allocation.states if position < stop]:
            self.slots.release(allocation.states.pop(position))
        if not self._prefixes.needs_snapshots:
            return
        # If the sequence ended now, the next turn would resume here or later.
        settled = sequence.boundary_before(stop - REWRITTEN_TOKENS)
        while len(allocation.recent_snapshots) > 1 and allocation.recent_snapshots[1] <= settled:
            if (key := sequence.key_at(allocation.recent_snapshots.pop(0))) in self._replaceable:
                self._replaceable.remove(key)
                self.slots.forget(key)
        for group, pages in zip(self.groups, allocation.pages, strict=True):
            number = group.first_page(settled) - 1
            while number >= 0 and pages[number] != NO_PAGE:
                group.pool.release(pages[number])
                pages[number], number = NO_PAGE, number - 1

    def release(self, sequence: Sequence) -> None:
        """Free a sequence's pages and slots. Published ones stay in the prefix cache."""
        if sequence not in self._allocations:
            return
        self.join(sequence)
        allocation = self._allocations.pop(sequence)
        full = allocation.committed // PAGE
        for group, pages in zip(self.groups, allocation.pages, strict=True):
            for number in reversed(range(len(pages))):  # A prefix's end is evicted first.
                if pages[number] == NO_PAGE:
                    break
                if group.window and self._caching and number < full:
                    group.pool.publish(pages[number], sequence.page_key(number))
                group.pool.release(pages[number])
        for slot in (*allocation.states.values(), *allocation.spare_slots):
            self.slots.release(slot)
        self._replaceable.difference_update(map(sequence.key_at, allocation.recent_snapshots))
        for key in sequence.page_keys[full:]:
            if self._prefixes.computing.get(key) is sequence:
                del self._prefixes.computing[key]
        sequence.computed = 0

    def _reserve_slots(
        self, sequence: Sequence, allocation: _Allocation, stop: int, first_draft: int
    ) -> bool:
        """Allocate the slots that a chunk writes. It reuses the slot that it reads, unless that
        state is still needed."""
        start, slot = sequence.computed, allocation.states.get(sequence.computed)
        missing = len(_required_saves(start, stop, first_draft)) - len(allocation.spare_slots)
        if (
            missing > 0
            and slot is not None
            and start != first_draft
            and not self.slots.is_shared(slot)
        ):
            pending = self._caching and allocation.committed < start == sequence.boundary_before(
                start
            )
            if missing > self.slots.available or not (pending or self.slots.is_published(slot)):
                missing -= 1
                if missing <= self.slots.available:
                    self.slots.unpublish(slot)
        if missing > self.slots.available:
            return False
        allocation.spare_slots += [self.slots.allocate() for _ in range(missing)]
        return True

    def _publish(self, sequence: Sequence, allocation: _Allocation, boundary: int) -> None:
        """Add the page that ends at `boundary`, and any snapshot there, to the prefix cache."""
        key, branches = sequence.key_at(boundary), boundary in allocation.branch_points
        self._prefixes.note_computed(sequence, key)
        for group, pages in zip(self.groups, allocation.pages, strict=True):
            if group.window is None:
                group.pool.publish(pages[boundary // PAGE - 1], key)
            elif branches:
                for number in range(group.first_page(boundary), boundary // PAGE):
                    group.pool.publish(pages[number], sequence.page_key(number))
        if boundary not in allocation.states:
            return
        if branches or key in self.slots:
            self._replaceable.discard(key)
        else:
            self._replaceable.add(key)
        self.slots.publish(allocation.states[boundary], key)
        allocation.recent_snapshots.append(boundary)


def _required_saves(start: int, stop: int, first_draft: int) -> tuple[int, ...]:
    """The positions at which a chunk must save the recurrent state: after its last token, and
    before its first draft token."""
    return (first_draft, stop) if start < first_draft < stop else (stop,)
