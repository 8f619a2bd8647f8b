"""Turns the scheduler's chunks into a runner's `Step`, and routes the output rows to the jobs."""

import itertools
from collections.abc import Iterable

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
    """How many of the last tokens are drafts."""
    forks: list["ScheduledChunk"] = attrs.field(factory=list)
    """The other branches of a tree of drafts. Each repeats a prefix of `tokens`, and adds one."""
    state: ChunkState = attrs.field(init=False)
    features: np.ndarray | None = None
    """The hidden states for a draft head, a row for each token."""
    valid: bool = False
    """True once the step has begun; false again if the job has since lost its state."""
    last_read: int = -1
    """The position of the last row that the job has read."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)

    def rejected(self) -> int:
        """How many draft tokens were rejected. The job reads the row of each accepted one."""
        return self.stop - 1 - self.last_read if self.drafted else 0

    def accepts_row(self, position: int) -> bool:
        """Whether the job wants the row at `position`, and accepted every draft up to there."""
        if not self.valid or self.job.finished or position != self.job.first_wanted:
            return False
        count = position + 1 - self.start
        first = 0 if self.drafted else count - 1
        return (
            self.job.sequence.tokens[self.start + first : position + 1] == self.tokens[first:count]
        )


_Readers = dict[int, tuple[ScheduledChunk, int]]
"""Maps a row of the step to its chunk, and to its position in that chunk's sequence."""


@attrs.define(eq=False)
class PendingStep:
    """A step that has begun. Workers may still be busy with it."""

    chunks: list[ScheduledChunk] = attrs.field(factory=list)
    logits: _Readers = attrs.field(factory=dict)
    outputs: dict[str, list[tuple[ScheduledChunk, range]]] = attrs.field(factory=dict)
    """For each entry point but the logits, the chunks that want it, and at which positions."""
    draws: _Readers = attrs.field(factory=dict)
    features: list[ScheduledChunk] = attrs.field(factory=list)
    future: StepFuture | None = None
    """`None` if every job failed before the step was submitted."""


@attrs.frozen
class Stepper:
    runner: Runner
    features: str | None = None
    """The entry point that a draft head reads."""

    def begin(self, scheduled: list[ScheduledChunk]) -> PendingStep:
        """Build a step and submit it. An error in building a job's chunk fails only that job."""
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
            if self.features and job.remaining_tokens > 1:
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
        """Wait for the step, and give each job its rows or its sampled tokens."""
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
            rows = result.outputs[self.features]  # `begin` put the features' rows last.
            for chunk in reversed(pending.features):
                rows, chunk.features = rows[: -len(chunk.tokens)], rows[-len(chunk.tokens) :]


def _deliver(
    rows: Iterable[np.ndarray | int], readers: Iterable[tuple[ScheduledChunk, int]]
) -> None:
    for (chunk, position), row in zip(readers, rows, strict=True):
        if chunk.accepts_row(position):
            chunk.last_read = position
            try:
                if isinstance(row, int):
                    chunk.job.read_token(row)
                else:
                    chunk.job.read(position, row)
            except ModelbayError as error:
                chunk.job.fail(error)
