"""Splits a model among workers, into pipeline stages and tensor-parallel shards."""

import bisect
import itertools
from collections.abc import Iterable

import attrs

from modelbay.errors import RequestError
from modelbay.manifest import Call, Manifest
from modelbay.plugin import ModelConfig

_MOST_ABOVE_EVEN = 1.3
"""A stage may hold this multiple of an even share of the weights, if that balances compute."""


@attrs.frozen
class ParallelLayout:
    stages: int = 1
    shards: int = 1

    @property
    def workers(self) -> int:
        return self.stages * self.shards

    def check(self, name: str, config: ModelConfig) -> None:
        if self.stages > config.layers:
            raise RequestError(
                f"pipeline_parallel_stages is {self.stages}, but {name} has {config.layers} "
                f"blocks. Choose at most {config.layers}."
            )

    def parts(self, whole: Manifest) -> list["Part"]:
        ranges = _block_ranges(whole, self.stages)
        return [
            Part(self, stage, rank, blocks)
            for stage, blocks in enumerate(ranges)
            for rank in range(self.shards)
        ]


@attrs.frozen
class Part:
    """What one worker runs: a stage's blocks, and one shard (`rank`) of them."""

    split: ParallelLayout
    stage: int
    rank: int
    blocks: range

    def __str__(self) -> str:
        places = ("stage", self.stage, self.split.stages), ("shard", self.rank, self.split.shards)
        named = [f"{kind} {index + 1} of {count}" for kind, index, count in places if count > 1]
        return ", ".join(named) or "the whole model"

    @property
    def shard(self) -> tuple[int, int] | None:
        return (self.rank, self.split.shards) if self.split.shards > 1 else None

    @property
    def is_last(self) -> bool:
        return self.stage == self.split.stages - 1

    def of(self, manifest: Manifest) -> Manifest:
        """Reduce the manifest of this shard's library to the calls and weights of this part."""
        picture = self.stage == self.rank == 0
        return manifest.keeping(self.blocks, entry_points=self.is_last, picture=picture)


def bytes_read(manifest: Manifest, calls: Iterable[Call | None]) -> int:
    numbers = {number for call in calls if call for number in call.weights}
    return sum(manifest.weights[number].nbytes for number in numbers)


def _block_ranges(whole: Manifest, stages: int) -> list[range]:
    """Divide the blocks among the stages.

    The output head and a vision tower take memory as blocks do, but almost no time in a prefill. So
    their bytes count only as much as is needed to keep the memory balanced.
    """
    starts = _possible_starts(whole)
    if len(starts) < stages:
        raise RequestError(
            f"pipeline_parallel_stages is {stages}, but blocks of this model share their KV cache, "
            f"so it has only {len(starts)} parts. Choose at most {len(starts)}."
        )
    starts.append(len(whole.blocks))
    blocks = [bytes_read(whole, whole.blocks[a:b]) for a, b in itertools.pairwise(starts)]
    tower, head = bytes_read(whole, [whole.picture]), bytes_read(whole, whole.entry_points.values())

    def costs(counted: float) -> list[float]:
        each: list[float] = list(blocks)
        each[0] += counted * tower
        each[-1] += counted * head
        return each

    sizes = costs(1)
    for twentieths in range(21):
        ranges = _even_runs(costs(twentieths / 20), stages)
        largest = max(sum(sizes[run.start : run.stop]) for run in ranges)
        if largest <= _MOST_ABOVE_EVEN * sum(sizes) / stages:
            break
    return [range(starts[run.start], starts[run.stop]) for run in ranges]


def _possible_starts(whole: Manifest) -> list[int]:
    """The blocks at which a stage may begin. Blocks that share a KV cache stay in one stage."""
    last_use = {state: number for number, call in enumerate(whole.blocks) for state in call.states}
    starts, reach = [], -1
    for number, call in enumerate(whole.blocks):
        if number > reach:
            starts.append(number)
        reach = max([reach, *(last_use[state] for state in call.states)])
    return starts


def _even_runs(costs: list[float], stages: int) -> list[range]:
    """Split `costs` into `stages` consecutive, non-empty ranges with about equal sums."""
    totals, bounds = list(itertools.accumulate(costs, initial=0)), [0]
    for left in range(stages, 1, -1):
        goal = totals[bounds[-1]] + (totals[-1] - totals[bounds[-1]]) / left
        above = bisect.bisect_left(totals, goal)
        nearest = above - 1 if goal - totals[above - 1] < totals[above] - goal else above
        bounds.append(min(max(nearest, bounds[-1] + 1), len(costs) - left + 1))
    return [range(*pair) for pair in itertools.pairwise([*bounds, len(costs)])]
