"""Speculative decoding: a proposer drafts the next tokens, and one step of the model verifies them.

The model chooses every token as it would have anyway, and a draft token is accepted only where it
equals that choice. So the distribution is unchanged, and so is each seeded or greedy reply.
"""

from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

from modelbay.engine.batching.sequence import Sequence


@attrs.define
class Guesses:
    """The draft tokens for one sequence."""

    chain: list[int] = attrs.field(factory=list)
    branches: list[tuple[int, int]] = attrs.field(factory=list)
    """Second choices, which make a tree: an index in the chain, and another token for it."""


class Features(NamedTuple):
    """The hidden states that a draft head reads: a row for each token from `start` on."""

    start: int
    rows: np.ndarray


class Proposer:
    """A source of draft tokens."""

    def propose(self, wanted: Mapping[Sequence, int], replies: int) -> Mapping[Sequence, Guesses]:
        """Draft up to `wanted[sequence]` tokens for each. The step has `replies` chunks in all."""
        raise NotImplementedError

    def forget(self, sequence: Sequence) -> None:
        """Drop the state of a sequence that has ended, or will be recomputed."""

    def read_features(self, made: Mapping[Sequence, Features]) -> None:
        """Called after each step, with the features of the tokens that were accepted."""

    def note_step(self, rows: int, forks: int, seconds: float) -> None:
        """Called with the model's time for each step without prefill."""


class PromptLookup(Proposer):
    """Drafts the tokens that followed the last occurrence of the sequence's final n-gram."""

    _SPANS = (4, 3, 2)
    """The n-gram sizes to try, in order."""

    def __init__(self) -> None:
        self._indexes: dict[Sequence, tuple[int, dict[tuple[int, ...], int]]] = {}
        """For each sequence: how many tokens are indexed, and where each n-gram last ended."""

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
                # Each rejected token costs a row, so draft no more than the length of the match.
                while span < min(count, at) and tokens[at - span - 1] == tokens[-span - 1]:
                    span += 1
                guess = tokens[at : at + min(count, span)]
                return guess if min(guess) >= 0 else []
        return []
