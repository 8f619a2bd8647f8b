"""Guesses at the next tokens, which one step of the model then checks together.

The model chooses every token as it would have anyway, and a guess is kept only where it was that
choice. So the distribution is unchanged, and so is each seeded or greedy reply.
"""

from collections.abc import Mapping
from typing import Protocol

import attrs

from modelbay.engine.batching.kv_cache import KVCache
from modelbay.engine.batching.sequence import Sequence
from modelbay.loading.budget import Budget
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


@attrs.define(eq=False)
class _Shadow:
    """The draft model's copy of a sequence."""

    sequence: Sequence
    sure: int
    """How many of its tokens are the real sequence's. The rest are guesses."""


class DraftModel:
    """Guesses by a smaller model with the same tokenizer, which has a cache of its own."""

    def __init__(self, runner: Runner, budget: Budget, *, vocab_size: int, chunk_size: int) -> None:
        self._runner, self._cache, self._context = runner, KVCache(budget), budget.context
        self._vocab_size, self._chunk_size = vocab_size, chunk_size
        self._shadows: dict[Sequence, _Shadow] = {}
        self._given_up: set[Sequence] = set()

    def propose(self, wanted: Mapping[Sequence, int]) -> Mapping[Sequence, list[int]]:
        # A long prompt is read over several steps, so that no reply waits for it.
        stops, spare = {}, self._chunk_size
        for real, count in wanted.items():
            if shadow := self._follow(real, count):
                start = shadow.sequence.computed
                stops[real] = stop = min(len(real.tokens), start + max(spare, count + 1))
                spare -= stop - start
        guesses: dict[Sequence, list[int]] = {}
        while stops:
            guessed = self._step(stops)
            for real, token in guessed.items():
                guesses.setdefault(real, []).append(token)
            stops = {real: stops[real] + 1 for real in guessed if len(guesses[real]) < wanted[real]}
        return guesses

    def forget(self, sequence: Sequence) -> None:
        self._given_up.discard(sequence)
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow.sequence)

    def _follow(self, real: Sequence, count: int) -> _Shadow | None:
        """Bring the shadow's tokens up to date, if this model can follow the sequence."""
        tokens, shadow = real.tokens, self._shadows.get(real)
        if real in self._given_up:
            return None
        new = tokens[shadow.sure if shadow else 0 :]
        if len(tokens) + count > self._context or not all(0 <= t < self._vocab_size for t in new):
            self._give_up(real)
            return None
        if shadow is None:
            sequence = Sequence(tokens, salt=real.salt)
            if not self._cache.admit(sequence, len(tokens) - 1, self._chunk_size):
                return None
            return self._shadows.setdefault(real, _Shadow(sequence, len(tokens)))
        sequence, right = shadow.sequence, shadow.sure
        # The last token is computed again even if it was guessed, for its logits.
        end = min(sequence.computed, len(tokens) - 1)
        while right < end and sequence.tokens[right] == tokens[right]:
            right += 1
        sequence.tokens[shadow.sure :], shadow.sure = new, len(tokens)
        self._cache.roll_back(sequence, right)
        self._cache.commit(sequence, right)
        return shadow if sequence.computed < len(tokens) else None

    def _step(self, stops: Mapping[Sequence, int]) -> dict[Sequence, int]:
        """Compute the shadows up to `stops`, and add a guess to each that is then at its end."""
        chunks: dict[Sequence, Chunk] = {}
        rows, row = {}, 0
        for real, stop in stops.items():
            shadow = self._shadows[real]
            sequence, guessed = shadow.sequence, max(stop - shadow.sure, 0)
            if not self._cache.reserve(sequence, stop, guessed):
                continue
            start, length = sequence.computed, len(sequence.tokens)
            pages, slot, saves = self._cache.advance(sequence, stop, guessed)
            chunks[real] = Chunk(sequence.tokens[start:stop], start, length, pages, (), slot, saves)
            row += stop - start
            if stop == length:
                rows[real] = row - 1
        if not chunks:
            return {}
        result = self._runner.submit(Step(list(chunks.values()), list(rows.values()))).result()
        guesses = {}
        for real, logits in zip(rows, result.logits, strict=True):
            guesses[real] = int(logits[: self._vocab_size].argmax())
            self._shadows[real].sequence.tokens.append(guesses[real])
        for index, real in enumerate(chunks):
            shadow = self._shadows[real]
            if index in result.errors:
                guesses.pop(real, None)
                self._give_up(real)
            elif stops[real] <= shadow.sure:
                self._cache.commit(shadow.sequence, stops[real])
        return guesses

    def _give_up(self, real: Sequence) -> None:
        self.forget(real)
        self._given_up.add(real)
