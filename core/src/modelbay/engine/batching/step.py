"""One pass through the model, and the handing of its output rows to the jobs."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from modelbay.engine.batching.job import Job
from modelbay.engine.batching.sequence import Picture
from modelbay.errors import ModelbayError, describe
from modelbay.registry.guard import fault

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
    """Where they begin in the step, once it has begun; `None` again if its result is void."""
    last_read: int = -1

    def rejected(self) -> int:
        """How many guesses did not hold. One that held has had its row read."""
        return self.start + len(self.tokens) - 1 - self.last_read if self.drafted else 0

    def holds_at(self, position: int) -> bool:
        """Whether the job wants the row at `position`, and all that went into it was right."""
        if self.row is None or self.job.finished or position != self.job.first_wanted:
            return False
        guessed = position >= self.start + len(self.tokens) - self.drafted
        right = self.job.sequence.tokens[position] == self.tokens[position - self.start]
        return right and (not guessed or self.last_read == position - 1)


_Wanted = tuple[int, Feed, int]
"""A row of a step, whose it is, and its position there."""


@attrs.frozen
class Pass:
    """A step that has begun. Workers may still be busy with it."""

    x: Any
    """The last block's output; `None` if no job came that far."""
    outputs: list[tuple[Callable[[], Any], list[_Wanted]]]


@attrs.frozen
class Stepper:
    runner: Any
    """A `Runner`, or what stands for one."""
    plugin: str

    def begin(self, feeds: list[Feed]) -> Pass:
        """A fault in one job fails only that job."""
        chunks, row = [], 0
        wanted: dict[str, list[_Wanted]] = {"logits": [], "states": [], "choose": []}
        for feed in feeds:
            job = feed.job
            try:
                chunks.append(job.sequence.chunk(feed.tokens, self._embed))
            except Exception as error:
                job.fail(error)
                continue
            positions = range(max(job.first_wanted, feed.start), feed.start + len(feed.tokens))
            if positions:
                rows = [(row + p - feed.start, feed, p) for p in positions]
                wanted[self._method_for(job, positions.start)] += rows
            feed.row, feed.last_read = row, positions.start - 1
            row += len(feed.tokens)
        if not chunks:
            return Pass(None, [])
        x, outputs = self.runner.forward(chunks), []
        for method, rows in wanted.items():
            for first in range(0, len(rows), _ROWS_AT_ONCE):
                some = rows[first : first + _ROWS_AT_ONCE]
                arguments: list[Any] = [[row for row, _, _ in some]]
                if method == "choose":
                    arguments.append([feed.job.plan(position) for _, feed, position in some])
                outputs.append((self._later(method, x, *arguments), some))
        return Pass(x, outputs)

    def finish(self, begun: Pass) -> None:
        while begun.outputs:
            output, wanted = begun.outputs.pop(0)
            _deliver(output(), wanted)

    def close(self) -> None:
        """Any thread may call it, to end a wait for workers."""

    def _method_for(self, job: Job, position: int) -> str:
        if job.reads_states:
            return "states"
        return "choose" if self.runner.chooses_tokens and job.plan(position) else "logits"

    def _later(self, method: str, x: Any, *arguments: Any) -> Callable[[], Any]:
        """What a method of the runner makes of a step. Here it runs only when that is needed."""
        return functools.partial(getattr(self.runner, method), x, *arguments)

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


def _deliver(rows: Any, wanted: list[_Wanted]) -> None:
    for (_, feed, position), row in zip(wanted, rows, strict=True):
        if feed.holds_at(position):
            feed.last_read = position
            try:
                if isinstance(row, int):
                    feed.job.read_token(row)
                else:
                    feed.job.read(position, row)
            except ModelbayError as error:
                feed.job.fail(error)
