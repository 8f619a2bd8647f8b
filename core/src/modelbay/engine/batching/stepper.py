"""From the scheduler's chunks to a runner's step, and from its output rows back to the jobs."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs

from modelbay.engine.batching.job import Job
from modelbay.engine.batching.sequence import ChunkState
from modelbay.errors import ModelbayError
from modelbay.manifest import LOGITS
from modelbay.runtime.step import Chunk, Draw, Runner, Step, StepFuture


@attrs.define(eq=False)
class ScheduledChunk:
    """The tokens that one job puts through a step."""

    job: Job
    start: int
    tokens: list[int]
    drafted: int = 0
    """How many of them, at the end, are only guesses."""
    state: ChunkState = attrs.field(init=False)
    valid: bool = False
    """True once the step has begun; false again if the job has since lost its state."""
    last_read: int = -1

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def rejected(self) -> int:
        """How many guesses did not hold. One that held has had its row read."""
        return self.stop - 1 - self.last_read if self.drafted else 0

    def holds_at(self, position: int) -> bool:
        """Whether the job wants the row at `position`, and all that went into it was right."""
        if not self.valid or self.job.finished or position != self.job.first_wanted:
            return False
        guessed = position >= self.stop - self.drafted
        right = self.job.sequence.tokens[position] == self.tokens[position - self.start]
        return right and (not guessed or self.last_read == position - 1)


_Readers = dict[int, tuple[ScheduledChunk, int]]
"""For rows of a step: whose each is, and its position in that sequence."""


@attrs.define(eq=False)
class PendingStep:
    """A step that has begun. Workers may still be busy with it."""

    chunks: list[ScheduledChunk] = attrs.field(factory=list)
    logits: _Readers = attrs.field(factory=dict)
    outputs: dict[str, list[tuple[ScheduledChunk, range]]] = attrs.field(factory=dict)
    """For each other entry point, who wants which of its positions."""
    draws: _Readers = attrs.field(factory=dict)
    future: StepFuture | None = None
    """`None` if no job came that far."""


@attrs.frozen
class Stepper:
    runner: Runner

    def begin(self, scheduled: list[ScheduledChunk]) -> PendingStep:
        """A fault in one job fails only that job."""
        pending, row = PendingStep(), 0
        chunks: list[Chunk] = []
        draws: dict[int, Draw] = {}
        outputs: dict[str, list[int]] = {}
        for each in scheduled:
            job = each.job
            try:
                chunks.append(job.sequence.chunk(each.start, each.tokens, each.state))
            except Exception as error:
                job.fail(error)
                continue
            positions = range(max(job.first_wanted, each.start), min(job.wanted_until, each.stop))
            numbers = range(first := row + positions.start - each.start, first + len(positions))
            if job.entry_point == LOGITS:
                for number, position in zip(numbers, positions, strict=True):
                    if draw := job.plan(position, each.drafted > 0):
                        pending.draws[number], draws[number] = (each, position), draw
                    else:
                        pending.logits[number] = each, position
            elif positions:
                pending.outputs.setdefault(job.entry_point, []).append((each, positions))
                outputs.setdefault(job.entry_point, []).extend(numbers)
            each.valid, each.last_read = True, positions.start - 1
            pending.chunks.append(each)
            row += len(each.tokens)
        if chunks:
            step = Step(chunks, list(pending.logits), outputs, draws)
            pending.future = self.runner.submit(step)
        return pending

    def finish(self, pending: PendingStep) -> None:
        if pending.future is None:
            return
        result = pending.future.result()
        for index, error in result.errors.items():
            if (failed := pending.chunks[index]).valid:
                failed.job.fail(error)
        _deliver(result.logits, pending.logits.values())
        for name, readers in pending.outputs.items():
            ends = itertools.accumulate((len(positions) for _, positions in readers), initial=0)
            blocks = (result.outputs[name][start:end] for start, end in itertools.pairwise(ends))
            _deliver(blocks, ((chunk, positions.start) for chunk, positions in readers))
        _deliver(result.tokens, pending.draws.values())


def _deliver(rows: Iterable[Any], readers: Iterable[tuple[ScheduledChunk, int]]) -> None:
    for (chunk, position), row in zip(readers, rows, strict=True):
        if chunk.holds_at(position):
            chunk.last_read = position
            try:
                if isinstance(row, int):
                    chunk.job.read_token(row)
                else:
                    chunk.job.read(position, row)
            except ModelbayError as error:
                chunk.job.fail(error)
