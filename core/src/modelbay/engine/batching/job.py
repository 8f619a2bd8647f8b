"""`Job`, the unit that the scheduler runs: a sequence and a consumer of the model's output."""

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
class TokenScore:
    """A token's log-probability before any sampling setting, and the top alternatives."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    offset: int = 0
    """Where the token's text starts in the reply."""


@attrs.define
class Update:
    """What a job has produced since its last update."""

    index: int
    events: list[Event] = attrs.field(factory=list)
    tokens: list[int] = attrs.field(factory=list)
    scores: list[TokenScore] = attrs.field(factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if event.kind == "text")


class Job(abc.ABC):
    """One sequence to run through the model. Subclasses generate text, embed or score."""

    entry_point = LOGITS
    """The entry point whose output rows are passed to `read`."""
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
    def remaining_tokens(self) -> float:
        """How many more tokens the job may generate."""
        return 0

    @property
    @abc.abstractmethod
    def first_wanted(self) -> int:
        """The first position whose output is still needed. No cached page may cover it."""

    @abc.abstractmethod
    def read(self, position: int, row: np.ndarray) -> None:
        """Consume the model's output at `position`. This may append tokens to the sequence.

        Logits come one row at a time. For any other entry point, `row` is 2-D and holds all of the
        step's rows from `position` on.
        """

    def plan(self, position: int, guesses: bool) -> Draw | None:
        """The settings with which the device can sample this position, or `None` if the job needs
        the logits. With settings, `read_token` is called instead of `read`.

        `guesses` says whether the step also verifies draft tokens of this job.
        """
        return None

    def read_token(self, token: int) -> None:
        """Consume the token that the device sampled as `plan` asked."""
        raise NotImplementedError

    def resume(self) -> None:  # noqa: B027
        """Called before each step, to append a token that `read` had to defer."""

    def take_update(self) -> Update | None:
        """Hand over the output since the last call, or `None` if there is none."""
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
