"""Adaptive speculation: how many draft tokens to make and to verify in each step.

An accepted draft token saves the time of one token without speculation. Verifying it costs a row of
the model's step, and making it costs a step of the draft model. It is made if measured step times
and acceptance rates say that it will pay.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

_BUCKETS = 10
"""Acceptance is counted in this many equal buckets of the draft model's own probability."""
_WARMUP_STEPS = 12
"""The first steps verify drafts of 1 to 3 tokens whatever they cost, to measure the times."""
_PROBE_SHARE = 0.02
"""While drafting does not pay, this share of the time goes to probing whether that has changed."""
_MOST_BRANCHES = 3


class Candidate(NamedTuple):
    token: int
    confidence: float
    """The draft model's probability for the token."""


class StepTime:
    """A least-squares fit of recent step times: a constant, plus a cost per row and per fork."""

    _DECAY = 0.98
    _INERTIA = np.array([0.001, 0.5, 0.5])
    """Holds each term at its last value while steps do not vary. Drift goes to the constant."""
    _FIT_EVERY = 16
    """After the warm-up, in steps. A fit takes as long as 3% of a small model's step."""

    def __init__(self) -> None:
        self.steps, self._terms = 0, np.zeros(3)
        self._moments, self._sums = np.zeros((3, 3)), np.zeros(3)
        self._unfitted: list[tuple[float, float, float, float]] = []
        self._constant = self.row = self.fork = 0.0

    def __call__(self, rows: int) -> float:
        return max(self._constant + self.row * rows, 0)

    def note(self, rows: int, forks: int, seconds: float) -> None:
        self.steps += 1
        if self.steps == 1:
            return  # The first step is slow, since it pages the weights in.
        if self.steps > _WARMUP_STEPS and (expected := self(rows) + self.fork * forks):
            seconds = min(seconds, 2 * expected)  # Another program may have had the core.
        self._unfitted.append((1, rows, forks, seconds))
        if self.steps <= _WARMUP_STEPS or len(self._unfitted) == self._FIT_EVERY:
            self._fit()

    def _fit(self) -> None:
        steps, self._unfitted = np.array(self._unfitted), []
        sizes, seconds, kept = steps[:, :-1], steps[:, -1], self._DECAY ** len(steps)
        self._moments = kept * self._moments + sizes.T @ sizes
        self._sums = kept * self._sums + seconds @ sizes
        self._terms = np.linalg.solve(
            self._moments + np.diag(self._INERTIA), self._sums + self._INERTIA * self._terms
        )
        self._constant = float(self._terms[0])
        self.row, self.fork = np.maximum(self._terms[1:], 0).tolist()


class AcceptanceRates:
    """How often recent draft tokens were accepted, by the draft model's confidence in them."""

    _DECAY = 0.995

    def __init__(self) -> None:
        # The prior takes the draft model's confidence as the acceptance rate.
        self._made = [1.0] * _BUCKETS
        self._right = [(bucket + 0.5) / _BUCKETS for bucket in range(_BUCKETS)]

    def note(self, guess: Candidate, right: bool) -> None:
        self._made = [count * self._DECAY for count in self._made]
        self._right = [count * self._DECAY for count in self._right]
        self._made[_bucket(guess)] += 1
        self._right[_bucket(guess)] += right

    def chance(self, guess: Candidate) -> float:
        return self._right[_bucket(guess)] / (self._made[_bucket(guess)] + 1e-9)

    def expected_gain(self, saving: float, cost: float) -> float:
        """The seconds that another draft token should save, if verified only when that pays."""
        buckets = zip(self._right, self._made, strict=True)
        gain = sum(max(right * saving - made * cost, 0) for right, made in buckets)
        return gain / sum(self._made)


def _bucket(guess: Candidate) -> int:
    return min(int(guess.confidence * _BUCKETS), _BUCKETS - 1)


class DraftPolicy:
    """Decides, token by token, whether to go on drafting and what to verify."""

    def __init__(self, *, adapts: bool, tree_width: int | None, recurrent: bool) -> None:
        """Without `adapts`, drafts always have their full length. `tree_width` fixes the forks."""
        self._adapts, self._tree_width = adapts, tree_width
        # After a rejection, a recurrent model recomputes the accepted tokens.
        self._rows_each = 2 if recurrent else 1
        self.model_time, self.draft_time = StepTime(), StepTime()
        self._first, self._later, self.second_choices = (
            AcceptanceRates(),
            AcceptanceRates(),
            AcceptanceRates(),
        )
        self._saving = self._cost = self._until_probe = 0.0
        self._forced = 0
        """How many tokens of each chain this step drafts and verifies whatever they cost."""
        self._probes = False

    def rates_at(self, place: int) -> AcceptanceRates:
        """The acceptance rates at an index of the chain, given that all before it are accepted."""
        return self._later if place else self._first

    def begin_step(self, replies: int, guessing: int) -> None:
        step = self.model_time(replies)
        self._saving, self._cost = step / replies, self.model_time.row * self._rows_each
        self._probes, self._forced = False, 0
        if self.model_time.steps < _WARMUP_STEPS:
            self._forced = 1 + self.model_time.steps % 3
        elif not self.should_draft(0, [1.0] * guessing):
            self._until_probe -= step
            if self._until_probe <= 0:
                self._probes, self._forced = True, 1

    def end_step(self, drafting_seconds: float, guesses: int) -> None:
        if self._probes:
            self._until_probe = (drafting_seconds + guesses * self._cost) / _PROBE_SHARE

    def should_draft(self, place: int, chances: Collection[float]) -> bool:
        """Whether to run another draft step. `chances` are those of each chain's acceptance."""
        if not self._adapts or place < self._forced:
            return True
        rates = self.rates_at(place)
        gain = sum(rates.expected_gain(each * self._saving, self._cost) for each in chances)
        return gain >= self.draft_time(len(chances))

    def should_verify(self, place: int, chance: float) -> bool:
        """Whether to verify a token whose chain, up to and including it, has this chance."""
        return not self._adapts or place < self._forced or chance * self._saving >= self._cost

    def choose_branches(self, chances: list[float]) -> list[int]:
        """The indices at which to fork a chain, given the chance of each second choice."""
        places = sorted(range(len(chances)), key=lambda place: -chances[place])
        if self._tree_width is not None:
            return places[: self._tree_width - 1]
        if not self._adapts or self._forced:
            return []
        time = self.model_time
        # A fork repeats the last token and the chain before it.
        costs = [(place + 2) * self._cost + time.fork for place in range(len(chances))]
        return [at for at in places if chances[at] * self._saving > costs[at]][:_MOST_BRANCHES]
