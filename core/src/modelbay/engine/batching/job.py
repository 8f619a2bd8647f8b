"""What the scheduler runs: a sequence, and something to do with the model's output for it."""

import abc
import sys
import time
from collections.abc import Callable

import attrs
import numpy as np

from modelbay.engine.batching.sequence import Sequence
from modelbay.manifest import LOGITS
from modelbay.runtime.step import Draw
from modelbay.text.reply.events import Event


@attrs.frozen
class Scored:
    """A token with the model's own log-probability, and the likeliest tokens in its place."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int = 0
    """Where its text starts in the reply."""


@attrs.define
class Update:
    """What a job has produced since its last update."""

    index: int
    events: list[Event] = attrs.field(factory=list)
    tokens: list[int] = attrs.field(factory=list)
    scores: list[Scored] = attrs.field(factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if event.kind == "text")


class Job(abc.ABC):
    entry_point = LOGITS
    """Whose rows `read` takes."""
    wanted_until = sys.maxsize
    """No output is needed from this position on."""

    def __init__(self, index: int, sequence: Sequence) -> None:
        self.index, self.sequence = index, sequence
        self.priority = 0
        """As in vLLM, a lower number runs first. Set it before the job is submitted."""
        self.prompt_tokens = len(sequence.tokens)
        self.cached_tokens: int | None = None
        self.generated = 0
        self.created = time.perf_counter()
        self.first_token_at: float | None = None
        self.finished_at = self.created
        self.finished = False
        self.error: Exception | None = None
        self.on_failure: Callable[[Job], None] | None = None
        """Called on the thread that fails or cancels the job."""
        self._update = Update(index)

    @property
    def room(self) -> float:
        """How many more tokens it may add."""
        return 0

    @property
    @abc.abstractmethod
    def first_wanted(self) -> int:
        """The first position whose output is still needed. No cached page may cover it."""

    @abc.abstractmethod
    def read(self, position: int, row: np.ndarray) -> None:
        """Take the model's output at a position. It may add tokens to the sequence.

        Of another entry point than the logits, it gets all of a step's rows from there on at once.
        """

    def plan(self, position: int, guesses: bool) -> Draw | None:
        """How a device may choose the token itself. `read_token` then takes the place of `read`.

        `guesses` says that the step also has guessed tokens of this job.
        """
        return None

    def read_token(self, token: int) -> None:
        raise NotImplementedError

    def resume(self) -> None:  # noqa: B027
        """Called before each step. If `read` had to leave its token for later, add it now."""

    def take_update(self) -> Update | None:
        if not (self._update.tokens or self._update.finish_reason):
            return None
        update, self._update = self._update, Update(self.index)
        return update

    def fail(self, error: Exception) -> None:
        self.error, self.finished = error, True
        if self.on_failure:
            self.on_failure(self)

    def _finish(self, reason: str) -> None:
        self.finished_at = time.perf_counter()
        self.finished, self._update.finish_reason = True, reason
