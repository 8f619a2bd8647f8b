"""The pages and slots that each sequence holds, from its admission to its release.

A chunk passes through three calls. `reserve` finds room for it, `advance` says where it reads and
writes, and `commit`, once the step has succeeded, offers its state to the prefix cache and frees
what the sequence has left behind.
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
    pages: list[list[int]]
    """For each group."""
    committed: int
    """How many tokens have come back from the model without an error."""
    states: dict[int, int] = attrs.field(factory=dict)
    """After how many tokens the state is in which slot: the present one, those that are to become
    snapshots, and the one before any guesses."""
    spare_slots: list[int] = attrs.field(factory=list)
    """Reserved for the next chunk."""
    branch_points: set[int] = attrs.field(factory=set)
    """The boundaries from which other sequences are expected to go on."""
    latest: list[int] = attrs.field(factory=list)
    """The boundaries of the snapshots that it keeps only in case it ends soon."""
    forks: list[tuple[range, ChunkState]] = attrs.field(factory=list)
    """Those in flight, each with the numbers of the pages that are its own."""


class KVCacheManager:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._caching = budget, budget.caches_prefixes
        sizes = zip(budget.capacity.pages, budget.idle.pages, budget.windows, strict=True)
        self.groups = [PageGroup(BlockPool(count, idle), window) for count, idle, window in sizes]
        self.slots = BlockPool(budget.capacity.slots, budget.idle.slots)
        self._prefixes = PrefixIndex(self.groups, self.slots)
        self._held: dict[Sequence, _Allocation] = {}
        self._replaceable: set[bytes] = set()  # Of the `latest`, those that nobody else wants.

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

    def worth_waiting_for(self, sequence: Sequence, limit: int) -> tuple[bytes, Sequence] | None:
        """The key of a prefix that a running sequence is about to add, and that sequence."""
        if not self._caching:
            return None
        boundary = self._prefixes.coming(sequence, limit)
        if not boundary or boundary <= self._prefixes.cached(sequence, limit):
            return None
        leader = self._prefixes.computing[key := sequence.key_at(boundary)]
        self._held[leader].branch_points.add(boundary)
        return key, leader

    def is_computing(self, key: bytes) -> bool:
        return key in self._prefixes.computing

    def admit(self, sequence: Sequence, limit: int, ahead: int) -> bool:
        """Start a sequence from what is cached of its first `limit` tokens, if there is room for
        `ahead` more in the windows, and for all of it in the other groups."""
        start = self._prefixes.cached(sequence, limit) if self._caching else 0
        held = self._held[sequence] = _Allocation([], start)
        for group in self.groups:
            first = group.first_page(start)
            keys = map(sequence.page_key, range(first, start // PAGE))
            held.pages.append([NO_PAGE] * first + [group.pool.acquire(key) for key in keys])
        if start and self.slots.count:
            held.states[start] = self.slots.acquire(key := sequence.key_at(start))
            self._replaceable.discard(key)
        sequence.computed, length = start, len(sequence.tokens)
        if not self.reserve(sequence, sequence.cut_at_or_after(min(start + ahead, length))):
            self.release(sequence)
            return False
        if self._caching:
            for number in range(start // PAGE, length // PAGE):
                self._prefixes.computing.setdefault(sequence.page_key(number), sequence)
            # The same prompt again; a chat's next turn; a third prompt that begins as two have.
            points = length - 1, length - REWRITTEN_TOKENS, self._prefixes.seen(sequence, limit)
            held.branch_points = {sequence.boundary_before(point) for point in points}
        return True

    def reserve(self, sequence: Sequence, stop: int, guessed: int = 0) -> bool:
        """Find room for a chunk up to `stop`, of which the last tokens are `guessed`."""
        held, whole = self._held[sequence], max(stop, len(sequence.tokens))
        missing = [
            pages_for(stop if group.window else whole) - len(pages)
            for group, pages in zip(self.groups, held.pages, strict=True)
        ]
        if any(n > group.pool.available for n, group in zip(missing, self.groups, strict=True)):
            return False
        if self.slots.count and not self._reserve_slots(sequence, held, stop, stop - guessed):
            return False
        for count, group, pages in zip(missing, self.groups, held.pages, strict=True):
            if count > 0:
                pages += [group.pool.allocate() for _ in range(count)]
        return True

    def fork(self, sequence: Sequence, stop: int) -> ChunkState | None:
        """Room for other guesses beside a reserved chunk's, if it is free. A fork has its own copy
        of each page that it writes, and saves no recurrent state."""
        held, start = self._held[sequence], sequence.computed
        own = range(start // PAGE, pages_for(stop))
        # The chunk must not write over the slot that the fork reads.
        slots = max(2 - len(held.spare_slots), 0) if self.slots.count else 0
        if slots > self.slots.available or any(len(own) > g.pool.available for g in self.groups):
            return None
        held.spare_slots += [self.slots.allocate() for _ in range(slots)]
        tables, copies = [], []
        for number, (group, pages) in enumerate(zip(self.groups, held.pages, strict=True)):
            tables.append([*pages[: own.start], *(group.pool.allocate() for _ in own)])
            if start % PAGE:
                copies.append(PageCopy(number, pages[own.start], tables[-1][own.start]))
        held.forks.append((own, ChunkState(tables, held.states.get(start), {}, tuple(copies))))
        return held.forks[-1][1]

    def join(self, sequence: Sequence, right: ChunkState | None = None) -> bool:
        """Free the forks. Returns whether the sequence has taken over the `right` one's tokens."""
        held, adopts = self._held[sequence], right is not None and not self.slots.count
        for own, fork in held.forks:
            for group, pages, forked in zip(self.groups, held.pages, fork.pages, strict=True):
                for number in own:
                    freed = forked[number]
                    if adopts and fork is right:
                        freed, pages[number] = pages[number], freed
                    group.pool.release(freed)
        held.forks = []
        return adopts

    def advance(self, sequence: Sequence, stop: int, guessed: int = 0) -> ChunkState:
        """Count a reserved chunk as computed: every later step will find it so."""
        held, start = self._held[sequence], sequence.computed
        sequence.computed = stop
        if not self.slots.count:
            return ChunkState(held.pages, None, {})
        slot, required = held.states.get(start), _required_saves(start, stop, stop - guessed)
        if len(held.spare_slots) < len(required):
            held.spare_slots.append(held.states.pop(start))
        saves = {position: held.spare_slots.pop() for position in required}
        if self._caching:
            for boundary in sorted({sequence.boundary_before(stop), *held.branch_points}):
                if start < boundary < stop and boundary not in saves and self.slots.available:
                    saves[boundary] = self.slots.allocate()
        held.states |= saves
        return ChunkState(held.pages, slot, saves)

    def roll_back(self, sequence: Sequence, right: int) -> None:
        """Forget the wrong guesses, past `right` tokens. A recurrent state goes back to before
        the right guesses too, and the next chunk takes those again."""
        if right >= sequence.computed:
            return
        states = self._held[sequence].states
        for position in [position for position in states if position > right]:
            self.slots.release(states.pop(position))
        sequence.computed = max(states) if self.slots.count else right

    def commit(self, sequence: Sequence, stop: int) -> None:
        """The state of the tokens up to `stop` is right, as far as it has not been rolled back."""
        held, stop = self._held[sequence], min(stop, sequence.computed)
        before, held.committed = held.committed, stop
        if self._caching:
            for number in range(before // PAGE, stop // PAGE):
                self._publish(sequence, held, (number + 1) * PAGE)
        for position in [position for position in held.states if position < stop]:
            self.slots.release(held.states.pop(position))
        if not self._prefixes.needs_snapshots:
            return
        # If the sequence ended now, the next turn would go on from here or from later.
        settled = sequence.boundary_before(stop - REWRITTEN_TOKENS)
        while len(held.latest) > 1 and held.latest[1] <= settled:
            if (key := sequence.key_at(held.latest.pop(0))) in self._replaceable:
                self._replaceable.remove(key)
                self.slots.forget(key)
        for group, pages in zip(self.groups, held.pages, strict=True):
            number = group.first_page(settled) - 1
            while number >= 0 and pages[number] != NO_PAGE:
                group.pool.release(pages[number])
                pages[number], number = NO_PAGE, number - 1

    def release(self, sequence: Sequence) -> None:
        if sequence not in self._held:
            return
        self.join(sequence)
        held = self._held.pop(sequence)
        full = held.committed // PAGE
        for group, pages in zip(self.groups, held.pages, strict=True):
            for number in reversed(range(len(pages))):  # A prefix's end is evicted first.
                if pages[number] == NO_PAGE:
                    break
                if group.window and self._caching and number < full:
                    group.pool.publish(pages[number], sequence.page_key(number))
                group.pool.release(pages[number])
        for slot in (*held.states.values(), *held.spare_slots):
            self.slots.release(slot)
        self._replaceable.difference_update(map(sequence.key_at, held.latest))
        for key in sequence.page_keys[full:]:
            if self._prefixes.computing.get(key) is sequence:
                del self._prefixes.computing[key]
        sequence.computed = 0

    def _reserve_slots(self, sequence: Sequence, held: _Allocation, stop: int, sure: int) -> bool:
        """A chunk writes over the slot that it reads, unless that state is still wanted."""
        start, slot = sequence.computed, held.states.get(sequence.computed)
        missing = len(_required_saves(start, stop, sure)) - len(held.spare_slots)
        if missing > 0 and slot is not None and start != sure and not self.slots.is_shared(slot):
            pending = self._caching and held.committed < start == sequence.boundary_before(start)
            if missing > self.slots.available or not (pending or self.slots.is_published(slot)):
                missing -= 1
                if missing <= self.slots.available:
                    self.slots.unpublish(slot)
        if missing > self.slots.available:
            return False
        held.spare_slots += [self.slots.allocate() for _ in range(missing)]
        return True

    def _publish(self, sequence: Sequence, held: _Allocation, boundary: int) -> None:
        key, branches = sequence.key_at(boundary), boundary in held.branch_points
        self._prefixes.note_computed(sequence, key)
        for group, pages in zip(self.groups, held.pages, strict=True):
            if group.window is None:
                group.pool.publish(pages[boundary // PAGE - 1], key)
            elif branches:
                for number in range(group.first_page(boundary), boundary // PAGE):
                    group.pool.publish(pages[number], sequence.page_key(number))
        if boundary not in held.states:
            return
        if branches or key in self.slots:
            self._replaceable.discard(key)
        else:
            self._replaceable.add(key)
        self.slots.publish(held.states[boundary], key)
        held.latest.append(boundary)


def _required_saves(start: int, stop: int, sure: int) -> tuple[int, ...]:
    """After a chunk's last token, and before its first guess."""
    return (sure, stop) if start < sure < stop else (stop,)
