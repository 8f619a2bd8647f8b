"""How many guesses to make and to check, from measured times and from how often they were right.

A right guess saves the time of one token without speculation. Checking it costs a row of the
model's step, and making it costs a step of the draft. A guess is made if it is expected to pay.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

_LEVELS = 10
"""Guesses are grouped by the draft's own probability for them, into so many equal ranges."""
_TRIAL_STEPS = 12
"""At first, drafts of every length are checked whatever they cost, so that times get known."""
_PROBE_SHARE = 0.02
"""While guessing does not pay, this share of the time goes to finding out whether that changes."""
_MOST_BRANCHES = 3


class Candidate(NamedTuple):
    token: int
    confidence: float
    """The draft's probability for it."""


class StepTime:
    """A least-squares fit of recent steps' seconds: a constant, and some for each row and fork."""

    _DECAY = 0.98
    _INERTIA = np.array([0.001, 0.5, 0.5])
    """Holds each term at its last value while steps do not vary. Drift goes to the constant."""

    def __init__(self) -> None:
        self.steps, self._terms = 0, np.zeros(3)
        self._moments, self._sums = np.zeros((3, 3)), np.zeros(3)
        self.row = self.fork = 0.0

    def __call__(self, rows: int) -> float:
        return max(float(self._terms[0]) + self.row * rows, 0)

    def note(self, rows: int, forks: int, seconds: float) -> None:
        self.steps += 1
        if self.steps == 1:
            return  # It has paged the weights in.
        sizes = np.array([1.0, rows, forks])
        if self.steps > _TRIAL_STEPS and (expected := self(rows) + self.fork * forks):
            seconds = min(seconds, 2 * expected)  # Another program may have had the core.
        self._moments = self._DECAY * self._moments + np.outer(sizes, sizes)
        self._sums = self._DECAY * self._sums + sizes * seconds
        self._terms = np.linalg.solve(
            self._moments + np.diag(self._INERTIA), self._sums + self._INERTIA * self._terms
        )
        self.row, self.fork = np.maximum(self._terms[1:], 0).tolist()


class HitRates:
    """How often recent guesses were right, by the draft's confidence in them."""

    _DECAY = 0.995

    def __init__(self) -> None:
        # Before any are counted, the draft is believed.
        self._made, self._right = np.ones(_LEVELS), (np.arange(_LEVELS) + 0.5) / _LEVELS

    def note(self, guess: Candidate, right: bool) -> None:
        self._made *= self._DECAY
        self._right *= self._DECAY
        self._made[_level(guess)] += 1
        self._right[_level(guess)] += right

    def chance(self, guess: Candidate) -> float:
        return float(self._right[_level(guess)] / (self._made[_level(guess)] + 1e-9))

    def expected_gain(self, saving: float, cost: float) -> float:
        """Of a guess that is yet to be made, and that will be checked only if that pays."""
        return float(
            np.maximum(self._right * saving - self._made * cost, 0).sum() / self._made.sum()
        )


def _level(guess: Candidate) -> int:
    return min(int(guess.confidence * _LEVELS), _LEVELS - 1)


class DraftPolicy:
    def __init__(self, *, adapts: bool, tree_width: int | None, recurrent: bool) -> None:
        """Unless it `adapts`, every guess that is allowed is made. A `tree_width` is kept to."""
        self._adapts, self._tree_width = adapts, tree_width
        self._rows_each = 2 if recurrent else 1  # After a wrong guess, it takes the others again.
        self.model_time, self.draft_time = StepTime(), StepTime()
        self._first, self._later, self.second_choices = HitRates(), HitRates(), HitRates()
        self._saving = self._cost = self._until_probe = 0.0
        self._forced = 0
        """So many guesses of this step are made and checked in any case."""
        self._probes = False

    def rates_at(self, place: int) -> HitRates:
        """For a place in the chain, given that the guesses before it are right."""
        return self._later if place else self._first

    def begin_step(self, replies: int, guessing: int) -> None:
        step = self.model_time(replies)
        self._saving, self._cost = step / replies, self.model_time.row * self._rows_each
        self._probes, self._forced = False, 0
        if self.model_time.steps < _TRIAL_STEPS:
            self._forced = 1 + self.model_time.steps % 3
        elif not self.makes(0, [1.0] * guessing):
            self._until_probe -= step
            if self._until_probe <= 0:
                self._probes, self._forced = True, 1

    def end_step(self, drafting_seconds: float, guesses: int) -> None:
        if self._probes:
            self._until_probe = (drafting_seconds + guesses * self._cost) / _PROBE_SHARE

    def makes(self, place: int, chances: Collection[float]) -> bool:
        """Whether to run the draft, for chains that are right so far with these chances."""
        if not self._adapts or place < self._forced:
            return True
        rates = self.rates_at(place)
        gain = sum(rates.expected_gain(each * self._saving, self._cost) for each in chances)
        return gain >= self.draft_time(len(chances))

    def checks(self, place: int, chance: float) -> bool:
        """Whether the model gets a guess that, with all before it, is right with this chance."""
        return not self._adapts or place < self._forced or chance * self._saving >= self._cost

    def choose_branches(self, chances: list[float]) -> list[int]:
        """Given the chance of the second choice at each place of a chain, the places to fork."""
        places = sorted(range(len(chances)), key=lambda place: -chances[place])
        if self._tree_width is not None:
            return places[: self._tree_width - 1]
        if not self._adapts or self._forced:
            return []
        time = self.model_time
        # A fork repeats the last token and the chain before it.
        costs = [(place + 2) * self._cost + time.fork for place in range(len(chances))]
        return [at for at in places if chances[at] * self._saving > costs[at]][:_MOST_BRANCHES]
