"""One pass through the model, and the handing of its output rows to the jobs."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from modelbay.engine.job import Job
from modelbay.engine.sequence import Picture
from modelbay.errors import ModelbayError, describe
from modelbay.registry.guard import fault
from modelbay.runtime.runner import Runner

_ROWS_AT_ONCE = 64  # Each row of logits is as wide as the vocabulary.


@attrs.define
class Feed:
    """The tokens that one job puts through a step."""

    job: Job
    start: int
    tokens: list[int]
    drafted: int = 0
    """How many of them, at the end, are only guesses."""
    row: int | None = None
    """Where they begin in the step, once it has run."""
    last_read: int = -1

    def rejected(self) -> int:
        """How many guesses did not hold. One that held has had its row read."""
        return self.start + len(self.tokens) - 1 - self.last_read if self.drafted else 0

    def holds_at(self, position: int) -> bool:
        """Whether the job wants the row at `position`, and all that went into it was right."""
        if self.job.finished or position != self.job.first_wanted:
            return False
        guessed = position >= self.start + len(self.tokens) - self.drafted
        right = self.job.sequence.tokens[position] == self.tokens[position - self.start]
        return right and (not guessed or self.last_read == position - 1)


@attrs.frozen
class Stepper:
    runner: Runner
    plugin: str

    def run(self, feeds: list[Feed]) -> Any:
        """Returns the last block's output. A fault in one job fails only that job."""
        chunks, row = [], 0
        wanted: dict[bool, list[tuple[int, Feed, int]]] = {False: [], True: []}
        for feed in feeds:
            job = feed.job
            try:
                chunks.append(job.sequence.chunk(feed.tokens, self._embed))
            except Exception as error:
                job.fail(error)
                continue
            positions = range(max(job.first_wanted, feed.start), feed.start + len(feed.tokens))
            wanted[job.reads_states] += [(row + p - feed.start, feed, p) for p in positions]
            feed.row, feed.last_read = row, positions.start - 1
            row += len(feed.tokens)
        if not chunks:
            return None
        x = self.runner.forward(chunks)
        _deliver(self.runner.logits, x, wanted[False])
        _deliver(self.runner.states, x, wanted[True])
        return x

    def _embed(self, picture: Picture) -> np.ndarray:
        if picture.embeddings is None:
            try:
                embeddings = self.runner.embed_picture(picture.arrays)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                cause = f"its arrays do not fit the model's picture_inputs ({describe(error)})"
                raise fault(self.plugin, "preprocess_image", cause) from error
            if len(embeddings) != picture.count:
                cause = f"it counted {picture.count} tokens, but the model made {len(embeddings)}"
                raise fault(self.plugin, "preprocess_image", cause)
            picture.embeddings = embeddings
        return picture.embeddings


def _deliver(
    output: Callable[[Any, list[int]], np.ndarray], x: Any, wanted: list[tuple[int, Feed, int]]
) -> None:
    for first in range(0, len(wanted), _ROWS_AT_ONCE):
        some = wanted[first : first + _ROWS_AT_ONCE]
        rows = output(x, [row for row, _, _ in some])
        for (_, feed, position), row in zip(some, rows, strict=True):
            if feed.holds_at(position):
                feed.last_read = position
                try:
                    feed.job.read(position, row)
                except ModelbayError as error:
                    feed.job.fail(error)
