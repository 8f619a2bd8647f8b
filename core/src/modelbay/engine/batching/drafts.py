"""Proposers that run a second model with its own KV cache: a smaller model, or a draft head."""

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
class _DraftState:
    """The draft model's copy of a real sequence, followed by its draft tokens."""

    sequence: Sequence
    known: int
    """How many of its tokens are the real sequence's. The rest are guesses."""
    offset: int = 0
    """The index of its first token in the real sequence."""
    guesses: list[tuple[Candidate, Candidate]] = attrs.field(factory=list)
    """The first and the second choice for each place after the known tokens."""
    features: Features | None = None
    """For a draft head: the features that it has not read yet, indexed as in `sequence`."""
    state: np.ndarray | None = None
    """For a draft head: its hidden state for the last token, which the next draft step reads."""


class DraftModel(Proposer):
    """A smaller model with the same tokenizer."""

    def __init__(
        self,
        draft: Draft,
        policy: DraftPolicy,
        chunk_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._model, self._cache, self._policy = draft, KVCacheManager(draft.budget), policy
        self._chunk_size, self._clock = chunk_size, clock
        self._drafts: dict[Sequence, _DraftState] = {}
        self._given_up: set[Sequence] = set()

    def propose(self, wanted: Mapping[Sequence, int], replies: int) -> Mapping[Sequence, Guesses]:
        began, policy = self._clock(), self._policy
        policy.begin_step(replies, len(wanted))
        if not policy.should_draft(0, [1.0] * len(wanted)):
            return {}
        # A long prompt is prefilled over several steps, so that no reply waits for it.
        stops, spare = {}, self._chunk_size
        for real, count in wanted.items():
            if draft := self._ready(real, count):
                start = draft.sequence.computed
                stops[real] = stop = min(draft.known, start + max(spare, count + 1))
                spare -= stop - start
        made = {real: Guesses() for real in stops}
        chances = dict.fromkeys(stops, 1.0)  # The chance that a whole chain is accepted.
        branch_chances: dict[Sequence, list[float]] = {real: [] for real in stops}
        place = 0
        while stops:
            going_on = {}
            for real, (first, second) in self._step(stops).items():
                chance = chances[real] * policy.rates_at(place).chance(first)
                if policy.should_verify(place, chance):
                    made[real].chain.append(first.token)
                    branch_chances[real].append(
                        chances[real] * policy.second_choices.chance(second)
                    )
                    chances[real] = chance
                    if place + 1 < wanted[real]:
                        going_on[real] = stops[real] + 1
            place += 1
            stops = (
                going_on if policy.should_draft(place, [chances[real] for real in going_on]) else {}
            )
        for real, guesses in made.items():
            if draft := self._drafts.get(real):
                places = policy.choose_branches(branch_chances[real])
                guesses.branches = [(at, draft.guesses[at][1].token) for at in places]
        policy.end_step(self._clock() - began, sum(len(each.chain) for each in made.values()))
        return made

    def note_step(self, rows: int, forks: int, seconds: float) -> None:
        self._policy.model_time.note(rows, forks, seconds)

    def forget(self, sequence: Sequence) -> None:
        self._given_up.discard(sequence)
        if draft := self._drafts.pop(sequence, None):
            self._cache.release(draft.sequence)

    def _ready(self, real: Sequence, count: int) -> _DraftState | None:
        """Bring a sequence's draft state up to date. `None` if nothing can be drafted for it."""
        if real in self._given_up:
            return None
        draft = self._drafts.get(real)
        new = real.tokens[draft.known if draft else 0 :]
        in_vocabulary = all(0 <= token < self._model.vocab_size for token in new)
        if not in_vocabulary or len(real.tokens) + count > self._model.budget.context:
            self._give_up(real)
            return None
        if draft is None:
            sequence = Sequence(real.tokens, salt=real.salt)
            if not self._cache.admit(sequence, len(new) - 1, self._chunk_size):
                return None
            return self._drafts.setdefault(real, _DraftState(sequence, len(new)))
        sequence, right = draft.sequence, draft.known
        # The last token is computed again even if it was guessed, for its logits.
        end = min(sequence.computed, len(real.tokens) - 1)
        while right < end and sequence.tokens[right] == real.tokens[right]:
            right += 1
        self._follow(draft, real, right)
        return draft if sequence.computed < draft.known else None

    def _follow(self, draft: _DraftState, real: Sequence, kept: int) -> None:
        """Score the guesses, replace them by the real tokens, and roll the cache back to `kept`."""
        new, policy = real.tokens[draft.offset + draft.known :], self._policy
        for place, (token, (first, second)) in enumerate(zip(new, draft.guesses, strict=False)):
            policy.rates_at(place).note(first, token == first.token)
            policy.second_choices.note(second, token == second.token)
            if token != first.token:
                break
        draft.sequence.tokens[draft.known :], draft.guesses = new, []
        draft.known += len(new)
        self._cache.roll_back(draft.sequence, kept)
        self._cache.commit(draft.sequence, kept)

    def _step(self, stops: Mapping[Sequence, int]) -> dict[Sequence, tuple[Candidate, Candidate]]:
        """Compute each sequence up to its stop, and draft a token for each that reaches its end."""
        began = self._clock()
        chunks: dict[_DraftState, Chunk] = {}
        last_rows, rows = {}, 0
        for real, stop in stops.items():
            draft = self._drafts[real]
            sequence, guessed = draft.sequence, max(stop - draft.known, 0)
            if not self._cache.reserve(sequence, stop, guessed):
                continue
            start, length = sequence.computed, len(sequence.tokens)
            pages, slot, saves, _ = self._cache.advance(sequence, stop, guessed)
            # A picture's token ids are negative.
            tokens = [max(token, 0) for token in sequence.tokens[start:stop]]
            chunks[draft] = Chunk(tokens, start, length, pages, (), slot, saves)
            rows += stop - start
            if stop == length:
                last_rows[draft] = rows - 1
        if not chunks:
            return {}
        result = self._run(chunks, last_rows)
        failed = {draft for index, draft in enumerate(chunks) if index in result.errors}
        for draft, logits in zip(last_rows, result.logits, strict=True):
            if choices := self._two_likeliest(logits):
                draft.guesses.append(choices)
                draft.sequence.tokens.append(choices[0].token)
            else:
                failed.add(draft)
        guesses = {}
        for real, stop in stops.items():
            if (draft := self._drafts[real]) in failed:
                self._give_up(real)
                continue
            if draft in chunks and stop <= draft.known:
                self._cache.commit(draft.sequence, stop)
            if draft in last_rows:
                guesses[real] = draft.guesses[-1]
        if guesses and rows <= 8 * len(guesses):  # Prefill costs less per row.
            self._policy.draft_time.note(rows, 0, self._clock() - began)
        return guesses

    def _run(
        self, chunks: Mapping[_DraftState, Chunk], last_rows: Mapping[_DraftState, int]
    ) -> StepResult:
        step = Step(list(chunks.values()), list(last_rows.values()))
        return self._model.runner.submit(step).result()

    def _two_likeliest(self, logits: np.ndarray) -> tuple[Candidate, Candidate] | None:
        """`None` if the logits are not finite."""
        logits, ids = logits[: self._model.vocab_size], self._model.token_ids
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
    """An EAGLE-style head: it reads each token with the model's features of the token before."""

    def read_features(self, made: Mapping[Sequence, Features]) -> None:
        stops = {}
        for real, (start, rows) in made.items():
            if not (draft := self._drafts.get(real) or self._admit(real, start)):
                continue
            assert draft.features is not None
            first, waiting = draft.features
            # A state that came from a guess is replaced by one from the model's features.
            self._follow(draft, real, first)
            repeated = first + len(waiting) - (start + 1 - draft.offset)
            if repeated < 0 or draft.known > self._model.budget.context or len(waiting) > 2 * PAGE:
                self._give_up(real)
                continue
            waiting = (
                np.concatenate([waiting, rows[repeated:]]) if len(waiting) else rows[repeated:]
            )
            draft.features = Features(first, waiting)
            # Full pages are computed now: features are large, and a later prompt may share them.
            if (stop := min(first + len(waiting), draft.known - 1) // PAGE * PAGE) > first:
                stops[real] = stop
        if stops:
            self._step(stops)

    def _admit(self, real: Sequence, start: int) -> _DraftState | None:
        """Start a draft state for a sequence whose features begin at `start`.

        The model gives no features for a prefix that it found in its prefix cache. Unless the
        head's cache has that prefix too, the head sees only what follows it.
        """
        for skipped in dict.fromkeys([0, start]) if real not in self._given_up else ():
            salt = repr((real.salt, real.adapter, real.tokens[: skipped + 1])).encode()
            sequence = Sequence(real.tokens[skipped + 1 :], salt=salt)
            if not self._cache.admit(sequence, start - skipped, self._chunk_size):
                break
            if sequence.computed == start - skipped:
                features = Features(sequence.computed, np.empty((0, 0), np.float32))
                draft = _DraftState(sequence, len(sequence.tokens), skipped + 1, features=features)
                return self._drafts.setdefault(real, draft)
            self._cache.release(sequence)
        return None

    def _ready(self, real: Sequence, count: int) -> _DraftState | None:
        if (draft := self._drafts.get(real)) is None or draft.features is None:
            return None
        first, waiting = draft.features
        self._follow(draft, real, first)
        complete = len(waiting) > 0 and first + len(waiting) == draft.known
        return draft if complete and draft.known + count <= self._model.budget.context else None

    def _run(
        self, chunks: Mapping[_DraftState, Chunk], last_rows: Mapping[_DraftState, int]
    ) -> StepResult:
        given = []
        for draft, chunk in chunks.items():
            assert draft.features is not None
            if draft.guesses:
                assert draft.state is not None
                given.append(draft.state[None])
            else:
                waiting, count = draft.features.rows, len(chunk.tokens)
                draft.features = Features(chunk.stop, waiting[count:])
                given.append(waiting[:count])
        # All chunks of a step are of one kind, and the other stream is zeros.
        rows, name = np.concatenate(given), FED_BACK if next(iter(chunks)).guesses else FEATURES
        sizes = self._model.stream_sizes.items()
        streams = {n: rows if n == name else np.zeros((len(rows), size), "f4") for n, size in sizes}
        picks = list(last_rows.values())
        step = Step(list(chunks.values()), picks, {STATES: picks}, streams=streams)
        result = self._model.runner.submit(step).result()
        for draft, state in zip(last_rows, result.outputs.get(STATES, ()), strict=True):
            draft.state = state
        return result
