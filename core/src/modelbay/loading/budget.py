"""The memory budget: the context length, and the number of KV cache pages and state slots."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Self

import attrs

from modelbay.errors import ModelbayError, RequestError
from modelbay.loading.options import Options
from modelbay.manifest import Manifest
from modelbay.pipeline.prepare import Prepared
from modelbay.plugin import ModelConfig
from modelbay.progress import in_bytes, notice
from modelbay.runtime.step import Capacity
from modelbay.system import resources
from modelbay.target import PAGE

REWRITTEN_TOKENS = 16
"""How many tokens at the end of a prompt or reply a chat template may render differently in the
next turn. Snapshots are kept from before these tokens."""
_IDLE_TOKENS = 32768
_SNAPSHOT_BYTES = 512 << 20
_SNAPSHOTS_EACH = 4
"""Snapshots for each sequence. A chat's turn leaves up to two at the end of its prompt, and two at
the end of its reply."""
_PAGES_TO_A_SLOT = 16
"""When memory is short, it is divided in the ratio of this many pages to one slot."""

StateMemory = tuple[Manifest, int]
"""One process's part of the model, and the bytes that it has for pages and slots."""


@attrs.frozen(kw_only=True)
class Budget:
    """How long a sequence may be, and how much state the runner holds."""

    context: int
    capacity: Capacity
    idle: Capacity
    """How much of the capacity the prefix cache may keep for sequences that have ended."""
    caches_prefixes: bool
    windows: Sequence[int | None]
    """Each cache group's sliding window; `None` if it has none, or the context fits in it."""
    page_bytes: Sequence[int]
    """Each cache group's page size. Like `slot_bytes`, it is summed over all processes."""
    slot_bytes: int
    hidden_size: int
    has_experts: bool = False

    @property
    def bytes(self) -> int:
        return _bytes_of(self.capacity, self.page_bytes, self.slot_bytes)

    @classmethod
    def of(cls, options: Options, model: Prepared, free: int) -> Self:
        """Plan for a whole model in this process, with `free` bytes left by its weights."""
        manifest = model.library.manifest
        usable = min(free, model.device.largest_cache(manifest))
        return cls.plan(options, model.source.config, [(manifest, usable)])

    @classmethod
    def plan(cls, options: Options, config: ModelConfig, memories: Sequence[StateMemory]) -> Self:
        """Plan the largest context, and then the most concurrency, that fit in every process."""
        longest = longest_context(config)
        asked, total = options.context_window_size, options.max_total_seq_length
        if asked and asked > longest:
            raise RequestError(
                f"context_window_size is {asked}, but this model's context is {longest} tokens."
            )
        if asked and total and total < asked:
            raise RequestError(
                f"max_total_seq_length is {total}, which is less than context_window_size, {asked}."
            )
        planner = _Planner(options, memories)
        required = pages_for(total or asked or 1)
        planner.check(required)
        context = asked or min(longest, total or longest)
        fitting = planner.most(required, pages_for(context), lambda n: planner.capacity(n, 0))
        if fitting * PAGE < context:
            notice(
                f"Memory limits the context to {fitting * PAGE} of this model's {context} tokens"
                f"{resources.memory_limit_hint()}."
            )
            context = fitting * PAGE
        if (options.attention_sink_size or 0) > context // 2:
            raise RequestError(
                f"attention_sink_size is {options.attention_sink_size}, but may be at most half "
                f"of the context, which is {context} tokens."
            )
        planner = _Planner(options, memories, context)
        least = max(required, pages_for(context))
        cap = least if total else options.max_num_sequence * least
        saturated = max(cap, planner.most_slots * _PAGES_TO_A_SLOT)
        load = planner.most(0, saturated, lambda n: planner.capacity(least, n, cap))
        return cls(
            context=context,
            capacity=planner.capacity(least, load, cap),
            idle=planner.idle(context),
            caches_prefixes=options.prefix_cache_mode != "disable"
            and bool(any(planner.page_bytes) or planner.slot_bytes),
            windows=planner.windows,
            page_bytes=planner.page_bytes,
            slot_bytes=planner.slot_bytes,
            hidden_size=config.hidden_size,
            has_experts=any(w.chosen < w.stack for part, _ in memories for w in part.weights),
        )


class _Planner:
    """Sizes the pools. One sequence of the whole context comes first, and the memory that is left
    goes to running more at once."""

    def __init__(
        self, options: Options, memories: Sequence[StateMemory], context: float = math.inf
    ) -> None:
        self._share, self._sequences = options.gpu_memory_utilization, options.max_num_sequence
        self._memories = [
            ([g.page_bytes for g in manifest.cache_groups], manifest.slot_bytes, free)
            for manifest, free in memories
        ]
        windows = (group.window for group in memories[0][0].cache_groups)
        self.windows = [window if window and window < context else None for window in windows]
        self.page_bytes = [sum(each) for each in zip(*(r[0] for r in self._memories), strict=True)]
        self.slot_bytes = sum(slot_bytes for _, slot_bytes, _ in self._memories)

        guesses = options.spec_draft_length if options.speculative_mode != "disable" else 0
        in_flight = options.prefill_chunk_size * min(options.pipeline_parallel_stages, 2)
        # Beyond its window, a sequence holds its chunks in flight and the tokens since a snapshot.
        self._beside_window = max(in_flight, 2 * guesses + 1) + REWRITTEN_TOKENS + 2 * PAGE
        self._snapshot_pages = [pages_for(window) + 1 if window else 0 for window in self.windows]
        snapshot = _bytes_of(Capacity(self._snapshot_pages, 1), self.page_bytes, self.slot_bytes)
        affordable = max(_SNAPSHOT_BYTES // max(snapshot, 1), _SNAPSHOTS_EACH)
        caching = options.prefix_cache_mode != "disable"
        self._snapshots = min(_SNAPSHOTS_EACH * self._sequences, affordable) if caching else 0
        slots_each = 1 + bool(guesses) + ((options.spec_tree_width or 1) > 1)
        self._least_slots = slots_each + min(self._snapshots, 1)
        self.most_slots = self._sequences * slots_each + self._snapshots

    def capacity(self, least: int, load: int, cap: int | None = None) -> Capacity:
        """The pools for one sequence of `least` pages, grown to hold `load` pages over all
        sequences, but no more than `cap`."""
        pages, cap = [], cap or least
        for window, snapshot in zip(self.windows, self._snapshot_pages, strict=True):
            one = least if window is None else min(least, pages_for(window + self._beside_window))
            most = cap if window is None else self._sequences * one + self._snapshots * snapshot
            pages.append(max(one, min(load, most, cap)))
        slots = min(self._least_slots + load // _PAGES_TO_A_SLOT, self.most_slots)
        return Capacity(pages, slots if self.slot_bytes else 0)

    def idle(self, context: int) -> Capacity:
        """How many pages and slots the prefix cache may keep for sequences that have ended."""
        most = pages_for(max(context, min(4 * context, _IDLE_TOKENS)))
        pages = [min(most, each * self._snapshots or most) for each in self._snapshot_pages]
        return Capacity(pages, self._snapshots)

    def most(self, low: int, high: int, capacity: Callable[[int], Capacity]) -> int:
        """The largest number up to `high` whose capacity fits in memory; at least `low`."""

        def too_large(number: int) -> bool:
            return any(
                _bytes_of(capacity(number), page_bytes, slot_bytes) > free * self._share
                for page_bytes, slot_bytes, free in self._memories
            )

        return low + bisect.bisect_left(range(low + 1, high + 1), True, key=too_large)

    def check(self, pages: int) -> None:
        """Raise unless one sequence of this many pages fits in every process."""
        for page_bytes, slot_bytes, free in self._memories:
            if (needed := _bytes_of(self.capacity(pages, 0), page_bytes, slot_bytes)) > free:
                state = ", with the recurrent state," if slot_bytes else ""
                raise ModelbayError(
                    f"A KV cache of {pages * PAGE} tokens{state} takes {in_bytes(needed)}, but the "
                    f"weights leave {in_bytes(max(free, 0))} free{resources.memory_limit_hint()}. "
                    "Choose a smaller context_window_size, max_total_seq_length or quantization."
                )


def _bytes_of(capacity: Capacity, page_bytes: Sequence[int], slot_bytes: int) -> int:
    pages = zip(capacity.pages, page_bytes, strict=True)
    return sum(count * size for count, size in pages) + capacity.slots * slot_bytes


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def longest_context(config: ModelConfig) -> int:
    """The model's context. Dynamic rope and YaRN extend it past what some configs state."""
    rope = config.rope
    if rope is not None and rope.scaling in ("dynamic", "yarn"):
        return max(config.context_length, int(rope.original_context * rope.factor))
    return config.context_length
