"""From the scheduler's chunks to a runner's step, and from its output rows back to the jobs."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from modelbay.engine.batching.job import Job
from modelbay.engine.batching.sequence import ChunkState
from modelbay.errors import ModelbayError
from modelbay.manifest import LOGITS
from modelbay.runtime.step import Chunk, Draw, PageCopy, Runner, Step, StepFuture


@attrs.define(eq=False)
class ScheduledChunk:
    """The tokens that one job puts through a step."""

    job: Job
    start: int
    tokens: list[int]
    drafted: int = 0
    """How many of them, at the end, are only guesses."""
    forks: list["ScheduledChunk"] = attrs.field(factory=list)
    """The other branches of a tree of guesses. Each repeats some of these tokens, and adds one."""
    state: ChunkState = attrs.field(init=False)
    features: np.ndarray | None = None
    """For a draft head, a row for each token."""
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
        count = position + 1 - self.start
        first = 0 if self.drafted else count - 1
        return (
            self.job.sequence.tokens[self.start + first : position + 1] == self.tokens[first:count]
        )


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
    features: list[ScheduledChunk] = attrs.field(factory=list)
    future: StepFuture | None = None
    """`None` if no job came that far."""


@attrs.frozen
class Stepper:
    runner: Runner
    features: str | None = None
    """The entry point that a draft head reads."""

    def begin(self, scheduled: list[ScheduledChunk]) -> PendingStep:
        """A fault in one job fails only that job."""
        pending, row = PendingStep(), 0
        chunks: list[Chunk] = []
        draws: dict[int, Draw] = {}
        outputs: dict[str, list[int]] = {}
        feature_rows: list[int] = []
        copies: list[PageCopy] = []
        for trunk, each in ((c, each) for c in scheduled for each in (c, *c.forks)):
            job = each.job
            try:
                chunks.append(job.sequence.chunk(each.start, each.tokens, each.state))
            except Exception as error:
                job.fail(error)
                continue
            least = each.start if each is trunk else each.stop - 1
            positions = range(max(job.first_wanted, least), min(job.wanted_until, each.stop))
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
            if self.features and job.room > 1:
                pending.features.append(each)
                feature_rows += range(row, row + len(each.tokens))
            copies += each.state.copies
            each.valid, each.last_read = True, positions.start - 1
            pending.chunks.append(each)
            row += len(each.tokens)
        if self.features:
            outputs.setdefault(self.features, []).extend(feature_rows)
        if chunks:
            step = Step(chunks, list(pending.logits), outputs, draws, copies=copies)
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
        if self.features and pending.features:
            rows = result.outputs[self.features]  # They are the last of this entry point's.
            for chunk in reversed(pending.features):
                rows, chunk.features = rows[: -len(chunk.tokens)], rows[-len(chunk.tokens) :]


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
