"""Guesses by a second model with a cache of its own: a smaller one, or a draft head."""

import time
from collections.abc import Callable, Mapping

import attrs
import numpy as np

from modelbay.engine.batching.draft_policy import Candidate, DraftPolicy
from modelbay.engine.batching.kv_cache import KVCacheManager
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.batching.speculation import Features, Guesses, Proposer
from modelbay.loading.drafts import Draft
from modelbay.manifest import FEATURES, FED_BACK, STATES
from modelbay.runtime.step import Chunk, Step, StepResult
from modelbay.target import PAGE


@attrs.define(eq=False)
class _Shadow:
    """The draft's copy of a sequence."""

    sequence: Sequence
    sure: int
    """How many of its tokens are the real sequence's. The rest are guesses."""
    offset: int = 0
    """The real index of its first token."""
    guesses: list[tuple[Candidate, Candidate]] = attrs.field(factory=list)
    """The first and the second choice for each place after the sure tokens."""
    features: Features | None = None
    """For a head: those that it has not read yet, by its own indices."""
    state: np.ndarray | None = None
    """For a head: what it made of its last token."""


class DraftModel(Proposer):
    """A smaller model with the same tokenizer."""

    def __init__(
        self,
        draft: Draft,
        policy: DraftPolicy,
        chunk_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._draft, self._cache, self._policy = draft, KVCacheManager(draft.budget), policy
        self._chunk_size, self._clock = chunk_size, clock
        self._shadows: dict[Sequence, _Shadow] = {}
        self._given_up: set[Sequence] = set()

    def propose(self, wanted: Mapping[Sequence, int], replies: int) -> Mapping[Sequence, Guesses]:
        began, policy = self._clock(), self._policy
        policy.begin_step(replies, len(wanted))
        if not policy.makes(0, [1.0] * len(wanted)):
            return {}
        # A long prompt is read over several steps, so that no reply waits for it.
        stops, spare = {}, self._chunk_size
        for real, count in wanted.items():
            if shadow := self._ready(real, count):
                start = shadow.sequence.computed
                stops[real] = stop = min(shadow.sure, start + max(spare, count + 1))
                spare -= stop - start
        made = {real: Guesses() for real in stops}
        chances = dict.fromkeys(stops, 1.0)  # That all of a chain is right.
        branch_chances: dict[Sequence, list[float]] = {real: [] for real in stops}
        place = 0
        while stops:
            going_on = {}
            for real, (first, second) in self._step(stops).items():
                chance = chances[real] * policy.rates_at(place).chance(first)
                if policy.checks(place, chance):
                    made[real].chain.append(first.token)
                    branch_chances[real].append(
                        chances[real] * policy.second_choices.chance(second)
                    )
                    chances[real] = chance
                    if place + 1 < wanted[real]:
                        going_on[real] = stops[real] + 1
            place += 1
            stops = going_on if policy.makes(place, [chances[real] for real in going_on]) else {}
        for real, guesses in made.items():
            if shadow := self._shadows.get(real):
                places = policy.choose_branches(branch_chances[real])
                guesses.branches = [(at, shadow.guesses[at][1].token) for at in places]
        policy.end_step(self._clock() - began, sum(len(each.chain) for each in made.values()))
        return made

    def note_step(self, rows: int, forks: int, seconds: float) -> None:
        self._policy.model_time.note(rows, forks, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._given_up.discard(sequence)
        if shadow := self._shadows.pop(sequence, None):
            self._cache.release(shadow.sequence)

    def _ready(self, real: Sequence, count: int) -> _Shadow | None:
        """Its shadow with the tokens up to date, if this model can guess what follows them."""
        if real in self._given_up:
            return None
        shadow = self._shadows.get(real)
        new = real.tokens[shadow.sure if shadow else 0 :]
        known = all(0 <= token < self._draft.vocab_size for token in new)
        if not known or len(real.tokens) + count > self._draft.budget.context:
            self._give_up(real)
            return None
        if shadow is None:
            sequence = Sequence(real.tokens, salt=real.salt)
            if not self._cache.admit(sequence, len(new) - 1, self._chunk_size):
                return None
            return self._shadows.setdefault(real, _Shadow(sequence, len(new)))
        sequence, right = shadow.sequence, shadow.sure
        # The last token is computed again even if it was guessed, for its logits.
        end = min(sequence.computed, len(real.tokens) - 1)
        while right < end and sequence.tokens[right] == real.tokens[right]:
            right += 1
        self._follow(shadow, real, right)
        return shadow if sequence.computed < shadow.sure else None

    def _follow(self, shadow: _Shadow, real: Sequence, kept: int) -> None:
        """Replace the guesses by the real tokens, and keep the state of the first `kept`."""
        new, policy = real.tokens[shadow.offset + shadow.sure :], self._policy
        for place, (token, (first, second)) in enumerate(zip(new, shadow.guesses, strict=False)):
            policy.rates_at(place).note(first, token == first.token)
            policy.second_choices.note(second, token == second.token)
            if token != first.token:
                break
        shadow.sequence.tokens[shadow.sure :], shadow.guesses = new, []
        shadow.sure += len(new)
        self._cache.roll_back(shadow.sequence, kept)
        self._cache.commit(shadow.sequence, kept)

    def _step(self, stops: Mapping[Sequence, int]) -> dict[Sequence, tuple[Candidate, Candidate]]:
        """Compute the shadows up to `stops`, and add a guess to each that is then at its end."""
        began = self._clock()
        chunks: dict[_Shadow, Chunk] = {}
        last_rows, rows = {}, 0
        for real, stop in stops.items():
            shadow = self._shadows[real]
            sequence, guessed = shadow.sequence, max(stop - shadow.sure, 0)
            if not self._cache.reserve(sequence, stop, guessed):
                continue
            start, length = sequence.computed, len(sequence.tokens)
            pages, slot, saves, _ = self._cache.advance(sequence, stop, guessed)
            tokens = [max(token, 0) for token in sequence.tokens[start:stop]]  # Not a picture's.
            chunks[shadow] = Chunk(tokens, start, length, pages, (), slot, saves)
            rows += stop - start
            if stop == length:
                last_rows[shadow] = rows - 1
        if not chunks:
            return {}
        result = self._run(chunks, last_rows)
        failed = {shadow for index, shadow in enumerate(chunks) if index in result.errors}
        for shadow, logits in zip(last_rows, result.logits, strict=True):
            if choices := self._two_likeliest(logits):
                shadow.guesses.append(choices)
                shadow.sequence.tokens.append(choices[0].token)
            else:
                failed.add(shadow)
        guesses = {}
        for real, stop in stops.items():
            if (shadow := self._shadows[real]) in failed:
                self._give_up(real)
                continue
            if shadow in chunks and stop <= shadow.sure:
                self._cache.commit(shadow.sequence, stop)
            if shadow in last_rows:
                guesses[real] = shadow.guesses[-1]
        if guesses and rows <= 8 * len(guesses):  # Prompts cost less for each row.
            self._policy.draft_time.note(rows, 0, self._clock() - began)
        return guesses

    def _run(self, chunks: Mapping[_Shadow, Chunk], last_rows: Mapping[_Shadow, int]) -> StepResult:
        step = Step(list(chunks.values()), list(last_rows.values()))
        return self._draft.runner.submit(step).result()

    def _two_likeliest(self, logits: np.ndarray) -> tuple[Candidate, Candidate] | None:
        """`None` if the logits are not numbers."""
        logits, ids = logits[: self._draft.vocab_size], self._draft.token_ids
        first = int(logits.argmax())
        if not np.isfinite(logits[first]):
            return None
        weights = np.exp(np.maximum(logits - logits[first], -80))  # No slow denormals.
        total, weights[first] = float(weights.sum()), 0
        second = int(weights.argmax())
        shares = 1 / total, float(weights[second]) / total
        if ids is not None:
            first, second = int(ids[first]), int(ids[second])
        return Candidate(first, shares[0]), Candidate(second, shares[1])

    def _give_up(self, real: Sequence) -> None:
        self.forget(real)
        self._given_up.add(real)


class DraftHead(DraftModel):
    """Reads each token together with the model's features of the token before."""

    def read_features(self, made: Mapping[Sequence, Features]) -> None:
        stops = {}
        for real, (start, rows) in made.items():
            if not (shadow := self._shadows.get(real) or self._admit(real, start)):
                continue
            assert shadow.features is not None
            first, waiting = shadow.features
            # A state that came from a guess is replaced by one from the model's features.
            self._follow(shadow, real, first)
            repeated = first + len(waiting) - (start + 1 - shadow.offset)
            if repeated < 0 or shadow.sure > self._draft.budget.context or len(waiting) > 2 * PAGE:
                self._give_up(real)
                continue
            waiting = (
                np.concatenate([waiting, rows[repeated:]]) if len(waiting) else rows[repeated:]
            )
            shadow.features = Features(first, waiting)
            # Full pages are computed now: features are large, and a later prompt may share them.
            if (stop := min(first + len(waiting), shadow.sure - 1) // PAGE * PAGE) > first:
                stops[real] = stop
        if stops:
            self._step(stops)

    def _admit(self, real: Sequence, start: int) -> _Shadow | None:
        """The model has no features of a prefix that it found in its cache. Unless this cache has
        that prefix too, the head sees only what follows it."""
        for skipped in dict.fromkeys([0, start]) if real not in self._given_up else ():
            salt = repr((real.salt, real.adapter, real.tokens[: skipped + 1])).encode()
            sequence = Sequence(real.tokens[skipped + 1 :], salt=salt)
            if not self._cache.admit(sequence, start - skipped, self._chunk_size):
                break
            if sequence.computed == start - skipped:
                features = Features(sequence.computed, np.empty((0, 0), np.float32))
                shadow = _Shadow(sequence, len(sequence.tokens), skipped + 1, features=features)
                return self._shadows.setdefault(real, shadow)
            self._cache.release(sequence)
        return None

    def _ready(self, real: Sequence, count: int) -> _Shadow | None:
        if (shadow := self._shadows.get(real)) is None or shadow.features is None:
            return None
        first, waiting = shadow.features
        self._follow(shadow, real, first)
        complete = len(waiting) > 0 and first + len(waiting) == shadow.sure
        return shadow if complete and shadow.sure + count <= self._draft.budget.context else None

    def _run(self, chunks: Mapping[_Shadow, Chunk], last_rows: Mapping[_Shadow, int]) -> StepResult:
        given = []
        for shadow, chunk in chunks.items():
            assert shadow.features is not None
            if shadow.guesses:
                assert shadow.state is not None
                given.append(shadow.state)
            else:
                rows, waiting = np.split(shadow.features.rows, [len(chunk.tokens)])
                shadow.features = Features(chunk.stop, waiting)
                given.append(rows)
        # All chunks of a step are of one kind, and the other stream is zeros.
        rows, name = np.vstack(given), FED_BACK if next(iter(chunks)).guesses else FEATURES
        sizes = self._draft.stream_sizes.items()
        streams = {n: rows if n == name else np.zeros((len(rows), size), "f4") for n, size in sizes}
        picks = list(last_rows.values())
        step = Step(list(chunks.values()), picks, {STATES: picks}, streams=streams)
        result = self._draft.runner.submit(step).result()
        for shadow, state in zip(last_rows, result.outputs.get(STATES, ()), strict=True):
            shadow.state = state
        return result
