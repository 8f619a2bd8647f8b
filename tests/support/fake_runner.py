"""A model without a library, which checks that every chunk finds the right state in its cache.

A token's "keys" and the recurrent state after it are one hash of all that it may see. A chunk
knows only its own tokens, so it must find that hash in the pages and the slot that it is given.
The reply depends on the hash, and `reply_to` works it out with no cache at all.
"""

import types
from concurrent.futures import Future

import attrs
import numpy as np

from modelbay.engine.batching.draft_policy import DraftPolicy
from modelbay.engine.batching.drafts import DraftHead, DraftModel
from modelbay.engine.batching.job import Job
from modelbay.engine.batching.pictures import PictureEncoder
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.engine.batching.speculation import PromptLookup
from modelbay.engine.batching.stepper import Stepper
from modelbay.errors import ModelbayError
from modelbay.loading.budget import Budget
from modelbay.loading.drafts import Draft
from modelbay.loading.options import Options
from modelbay.runtime.step import StepResult
from modelbay.target import PAGE

VOCABULARY = 4
OVERFLOWING = 99
"""A chunk with this token fails, and spoils what it writes."""


def hashes(state, tokens, start=0, spans=()):
    for position, token in enumerate(tokens, start):
        seen = [tuple(tokens[a - start : b - start]) for a, b in spans if a <= position < b]
        yield (state := hash((state, token, position, *seen)))


def next_token(state, noise=0):
    return 0 if noise and state // 7 % noise == 0 else state % 11 % VOCABULARY


def reply_to(prompt, length, spans=()):
    *_, state = hashes(0, prompt, 0, spans)
    reply = []
    for position in range(len(prompt), len(prompt) + length):
        reply.append(next_token(state))
        (state,) = hashes(state, reply[-1:], position)
    return reply


class FakeRunner:
    def __init__(self, budget, vocab_size=VOCABULARY, noise=0, seconds=lambda chunk: 0):
        self.vocab_size, self._noise, self._seconds = vocab_size, noise, seconds
        self._windows = budget.windows
        # For each token: the hash before it, and after it.
        self._pages = [np.zeros((count, PAGE, 2), np.int64) for count in budget.capacity.pages]
        self._slots = [None] * budget.capacity.slots
        self.now = self.step_seconds = 0.0
        self.steps = []

    @property
    def tokens(self):
        return sum(len(chunk.tokens) for step in self.steps for chunk in step.chunks)

    def is_long(self, length):
        return False

    def close(self):
        pass

    def submit(self, step):
        self.steps.append(step)
        self._check_apart(step.chunks)
        for group, source, target in step.copies:
            self._pages[group][target] = self._pages[group][source]
        rows, errors = [], {}
        for index, chunk in enumerate(step.chunks):
            state = self._read(chunk)
            after = list(hashes(state, chunk.tokens, chunk.start, chunk.spans))
            if OVERFLOWING in chunk.tokens:
                errors[index] = ModelbayError("overflow")
            self._write(chunk, [state, *after])
            self.now += self._seconds(chunk)
            rows += after
        future, self.now = Future(), self.now + self.step_seconds
        future.set_result(attrs.evolve(self._result(step, rows), errors=errors))
        return future

    def _result(self, step, states):
        logits = np.zeros((len(step.logits), VOCABULARY))
        for own, row in zip(logits, step.logits, strict=True):
            own[next_token(states[row])] = 8  # If noise leads it astray, this is its second choice.
            own[next_token(states[row], self._noise)] = 9
        outputs = {name: np.array(states)[list(rows), None] for name, rows in step.outputs.items()}
        return StepResult(logits=logits, outputs=outputs)

    def _cells(self, table, start, stop):
        positions = np.arange(start, stop)
        pages = np.asarray(table)[positions // PAGE]
        assert (pages >= 0).all()
        return pages, positions % PAGE

    def _read(self, chunk):
        assert all(chunk.start <= start and stop <= chunk.stop for start, stop in chunk.spans)
        assert (chunk.slot is None) == (chunk.start == 0 or not self._slots)
        found = set() if chunk.start else {0}
        if chunk.slot is not None:
            position, state = self._slots[chunk.slot]
            assert position == chunk.start
            found.add(state)
        for window, memory, table in zip(self._windows, self._pages, chunk.pages, strict=True):
            first = max(chunk.start - window + 1, 0) if window else 0
            if first < chunk.start:
                seen = memory[self._cells(table, first, chunk.start)]
                assert (seen[1:, 0] == seen[:-1, 1]).all()
                found.add(int(seen[-1, 1]))
        (state,) = found
        return state

    def _write(self, chunk, states):
        for memory, table in zip(self._pages, chunk.pages, strict=True):
            memory[self._cells(table, chunk.start, chunk.stop)] = np.c_[states[:-1], states[1:]]
        for position, slot in chunk.saves.items():
            assert chunk.start < position <= chunk.stop
            self._slots[slot] = position, states[position - chunk.start]

    def _check_apart(self, chunks):
        """A real runner takes a step's chunks in any order."""
        written, used = [], []
        for chunk in chunks:
            first, last = chunk.start // PAGE, (chunk.stop - 1) // PAGE + 1
            assert len(set(chunk.saves.values())) == len(chunk.saves)
            writes, reads = {("slot", s) for s in chunk.saves.values()}, {("slot", chunk.slot)}
            for group, table in enumerate(chunk.pages):
                writes |= {(group, page) for page in table[first:last]}
                reads |= {(group, page) for page in table[:first]}
            written.append(writes)
            used.append(writes | reads)
        for index, writes in enumerate(written):
            assert not any(writes & each for each in used[:index] + used[index + 1 :])


class FakeHead(FakeRunner):
    """Its features are the model's hashes, so it is right only if it is given the right ones."""

    def _result(self, step, _):
        before = next(rows for rows in step.streams.values() if rows.dtype == np.int64)
        places = [
            (token, position + 1)
            for chunk in step.chunks
            for position, token in enumerate(chunk.tokens, chunk.start)
        ]
        pairs = zip(before[:, 0].tolist(), places, strict=True)
        return super()._result(step, [hash((state, *place)) for state, place in pairs])


class Reply(Job):
    """Greedy, of a fixed length. With `scored` it first reads every row of its prompt."""

    def __init__(self, sequence, length, priority=0, scored=False):
        super().__init__(0, sequence)
        self.priority, self.length, self.tokens = priority, length, []
        self._scored, self._next = scored, 0

    @property
    def remaining_tokens(self):
        return self.length - self.generated

    @property
    def first_wanted(self):
        return self._next if self._scored and not self.generated else len(self.sequence.tokens) - 1

    def read(self, position, row):
        self._next = position + 1
        if self._next == len(self.sequence.tokens):
            self.tokens.append(int(row.argmax()))
            self.sequence.tokens.append(self.tokens[-1])
            self._update.tokens.append(self.tokens[-1])
            self.generated += 1
            if not self.remaining_tokens:
                self._finish("length")


def plan(groups, slot_bytes=0, free=1 << 40, context=32768, hidden_size=1024, **given):
    """`groups` maps each window to its page's bytes."""
    options = Options.read(given)
    cache_groups = [types.SimpleNamespace(window=w, page_bytes=size) for w, size in groups.items()]
    manifest = types.SimpleNamespace(cache_groups=cache_groups, slot_bytes=slot_bytes, weights=[])
    config = types.SimpleNamespace(context_length=context, rope=None, hidden_size=hidden_size)
    return options, Budget.plan(options, config, [(manifest, free)])


def scheduler_for(options, budget, *, noise=3, draft_seconds=0, **runner_options):
    runner, proposer, reads = FakeRunner(budget, **runner_options), None, None
    if options.speculative_mode == "prompt_lookup":
        proposer = PromptLookup()
    elif options.draft_model:
        reads = "states" if options.speculative_mode == "eagle" else None
        kind, fake = (DraftHead, FakeHead) if reads else (DraftModel, FakeRunner)
        own_budget = plan({None: 1}, context=budget.context)[1] if reads else budget
        runner.draft = own = fake(own_budget, noise=noise)
        own.step_seconds, sizes = draft_seconds, {"features": 1, "fed_back": 1}
        draft = Draft(runner=own, budget=own_budget, vocab_size=VOCABULARY, stream_sizes=sizes)
        policy = DraftPolicy(
            adapts=options.adapts_draft,
            tree_width=options.spec_tree_width,
            recurrent=bool(budget.slot_bytes),
        )
        proposer = kind(draft, policy, options.prefill_chunk_size, lambda: own.now)
    pictures = PictureEncoder(runner, "fake", budget.caches_prefixes)
    return Scheduler(
        Stepper(runner, reads), options, budget, proposer, pictures, lambda: runner.now
    ), runner


def run(scheduler, *requests, until=None):
    for jobs in requests:
        scheduler.add(jobs)
    for _ in range(5000):
        if until() if until else not scheduler.busy:
            return
        scheduler.step()
    raise AssertionError("the scheduler makes no progress")
