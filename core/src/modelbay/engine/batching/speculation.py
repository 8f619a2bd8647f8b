"""Guesses at the next tokens, which one step of the model then checks together.

The model chooses every token as it would have anyway, and a guess is kept only where it was that
choice. So the distribution is unchanged, and so is each seeded or greedy reply.
"""

from collections.abc import Mapping
from typing import Protocol

from modelbay.engine.batching.pages import PagePool
from modelbay.engine.batching.sequence import Sequence
from modelbay.runtime.step import Chunk, Runner, Step


class Proposer(Protocol):
    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, list[int]]:
        """For each sequence, up to so many tokens that may follow."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended or was rewritten."""


class PromptLookup:
    """Guesses that the text goes on as it did the last time that it ended in the same tokens."""

    _SPANS = (4, 3, 2)

    def __init__(self) -> None:
        self._indexes: dict[Sequence, tuple[int, dict[tuple[int, ...], int]]] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, list[int]]:
        return {sequence: self._guess(sequence, count) for sequence, count in wanted.items()}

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


class DraftModel:
    """Guesses by a smaller model with the same tokenizer, which has a cache of its own."""

    def __init__(
        self, runner: Runner, pages: PagePool, *, context: int, vocab_size: int, chunk_size: int
    ) -> None:
        self._runner, self._pages = runner, pages
        self._context, self._vocab_size, self._chunk_size = context, vocab_size, chunk_size
        self._shadows: dict[Sequence, Sequence] = {}

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, list[int]]:
        shadows = {s: self._shadows[s] for s, count in wanted.items() if self._catch_up(s, count)}
        for step in range(max((wanted[sequence] for sequence in shadows), default=0)):
            active = [shadow for sequence, shadow in shadows.items() if step < wanted[sequence]]
            chunks = [self._advance(shadow) for shadow in active]
            logits = self._runner.submit(Step(chunks, range(len(active)))).result().logits
            for shadow, row in zip(active, logits, strict=True):
                shadow.tokens.append(int(row[: self._vocab_size].argmax()))
        return {s: shadow.tokens[len(s.tokens) :] for s, shadow in shadows.items()}

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self._pages.release(shadow)

    def _catch_up(self, sequence: Sequence, count: int) -> bool:
        """Compute all of a sequence but its last token, if this model can follow it."""
        tokens = sequence.tokens
        shadow = self._shadows.setdefault(sequence, Sequence([], salt=sequence.salt))
        kept = min(shadow.computed, len(tokens) - 1)
        while shadow.tokens[:kept] != tokens[:kept]:
            kept -= 1
        self._pages.roll_back(shadow, kept)
        shadow.tokens = list(tokens)
        new = tokens[shadow.computed :]
        if len(tokens) + count > self._context or not 0 <= min(new) <= max(new) < self._vocab_size:
            return False
        if not shadow.pages:
            self._pages.reuse(shadow, len(tokens) - 1)
        if not self._pages.grow(shadow, len(tokens) + count):
            return False
        while behind := len(tokens) - 1 - shadow.computed:
            self._runner.submit(Step([self._advance(shadow, min(behind, self._chunk_size))]))
        self._pages.publish(shadow)
        return True

    def _advance(self, shadow: Sequence, count: int = 1) -> Chunk:
        start = shadow.computed
        shadow.computed += count
        return Chunk(
            shadow.tokens[start : shadow.computed], start, len(shadow.tokens), [shadow.pages]
        )
