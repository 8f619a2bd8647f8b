"""Guesses at the next tokens, which one step of the model then checks together.

The model chooses every token as it would have anyway, and a guess is kept only where it was that
choice. So the distribution is unchanged, and so is each seeded or greedy reply.
"""

from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from modelbay.engine.batching.sequence import Sequence


@attrs.define
class Guesses:
    chain: list[int] = attrs.field(factory=list)
    branches: list[tuple[int, int]] = attrs.field(factory=list)
    """Second choices, which make it a tree: a place in the chain, and another token for it."""


class Features(NamedTuple):
    """What the model has made of a sequence's tokens from `start` on, a row for each."""

    start: int
    rows: np.ndarray


class Proposer:
    def propose(self, wanted: Mapping[Sequence, int], replies: int) -> Mapping[Sequence, Guesses]:
        """For each sequence, up to so many tokens that may follow. The step has `replies`."""
        raise NotImplementedError

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended or was rewritten."""

    def read_features(self, made: Mapping[Sequence, Features]) -> None:
        """Called after each step, with the rows of tokens that have turned out right."""

    def note_step(self, rows: int, forks: int, seconds: float) -> None:
        """How long the model took for a step without prompts."""


class PromptLookup(Proposer):
    """Guesses that the text goes on as it did the last time that it ended in the same tokens."""

    _SPANS = (4, 3, 2)

    def __init__(self) -> None:
        self._indexes: dict[Sequence, tuple[int, dict[tuple[int, ...], int]]] = {}

    def propose(self, wanted: Mapping[Sequence, int], replies: int) -> Mapping[Sequence, Guesses]:
        return {each: Guesses(self._guess(each, count)) for each, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)

    def _guess(self, sequence: Sequence, count: int) -> list[int]:
        tokens = sequence.tokens
        done, follows = self._indexes.get(sequence, (0, {}))
        for end in range(done, len(tokens)):
            follows.update({tuple(tokens[end - n : end]): end for n in self._SPANS if n <= end})
        self._indexes[sequence] = len(tokens), follows
        for span in self._SPANS:
            if (at := follows.get(tuple(tokens[-span:]))) is not None:
                # Each wrong guess costs a row, so go no further ahead than the match goes back.
                while span < min(count, at) and tokens[at - span - 1] == tokens[-span - 1]:
                    span += 1
                guess = tokens[at : at + min(count, span)]
                return guess if min(guess) >= 0 else []
        return []
