"""Which worker holds what of a model."""

import bisect
import itertools
from collections.abc import Iterable

import attrs

from modelbay.errors import RequestError
from modelbay.manifest import Call, Manifest, splits_evenly
from modelbay.plugin import ModelConfig

_MOST_ABOVE_EVEN = 1.3
"""How much more than an even share of the weights a stage may hold, for the sake of even work."""


@attrs.frozen
class Split:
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
        heads, kv_heads = config.heads, config.kv_heads
        if heads and not splits_evenly(heads, kv_heads, self.shards):
            counts = [str(n) for n in range(1, heads + 1) if splits_evenly(heads, kv_heads, n)]
            raise RequestError(
                f"tensor_parallel_shards is {self.shards}, which does not divide the {heads} heads "
                f"and {kv_heads} key/value heads of {name}. Choose from {', '.join(counts)}, or "
                "use pipeline_parallel_stages."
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
    split: Split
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
        """The manifest of its own shard's library, with only the calls and weights that it runs."""
        numbers: dict[int, int] = {}

        def kept(call: Call) -> Call:
            weights = [numbers.setdefault(number, len(numbers)) for number in call.weights]
            return attrs.evolve(call, weights=weights)

        def kept_if(wanted: bool, call: Call | None) -> Call | None:
            return kept(call) if wanted and call else None

        return attrs.evolve(
            manifest,
            embed=None,
            picture=kept_if(self.stage == self.rank == 0, manifest.picture),
            blocks=[kept(manifest.blocks[number]) for number in self.blocks],
            finish=kept_if(self.is_last, manifest.finish),
            head=kept_if(self.is_last, manifest.head),
            weights=[manifest.weights[number] for number in numbers],
        )


def bytes_read(manifest: Manifest, calls: Iterable[Call | None]) -> int:
    numbers = {number for call in calls if call for number in call.weights}
    return sum(manifest.weights[number].nbytes for number in numbers)


def _block_ranges(whole: Manifest, stages: int) -> list[range]:
    """The head and a picture tower take memory as blocks do, but next to no time in a prefill.
    So they are counted only as far as memory demands."""
    blocks = [bytes_read(whole, [block]) for block in whole.blocks]
    tower, head = (bytes_read(whole, [call]) for call in (whole.picture, whole.head))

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
    return ranges


def _even_runs(costs: list[float], stages: int) -> list[range]:
    """Of at least one block each."""
    totals, edges = list(itertools.accumulate(costs, initial=0)), [0]
    for left in range(stages, 1, -1):
        goal = totals[edges[-1]] + (totals[-1] - totals[edges[-1]]) / left
        above = bisect.bisect_left(totals, goal)
        nearest = above - 1 if goal - totals[above - 1] < totals[above] - goal else above
        edges.append(min(max(nearest, edges[-1] + 1), len(costs) - left + 1))
    return [range(*pair) for pair in itertools.pairwise([*edges, len(costs)])]
