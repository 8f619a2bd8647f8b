"""Continuous batching: which tokens go through the model in the next step.

A job is only ever "computed up to here". That one idea covers decoding, chunked prefill, the
prefix cache and preemption.
"""

import collections
from typing import Any

import attrs
import numpy as np

from modelbay.engine.job import Job
from modelbay.engine.pages import PagePool
from modelbay.engine.sequence import Picture
from modelbay.errors import ModelbayError, describe
from modelbay.registry.guard import fault
from modelbay.runtime.runner import Runner

COUNTERS = (
    "steps",
    "sequences",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "preemptions",
)
_ROWS_AT_ONCE = 64  # Each row of logits is as wide as the vocabulary.


@attrs.frozen
class Feed:
    """The tokens that one job puts through a step."""

    job: Job
    start: int
    tokens: list[int]


class Scheduler:
    def __init__(
        self, runner: Runner, pages: PagePool, max_sequences: int, chunk_size: int, plugin: str
    ) -> None:
        self._runner, self.pages, self._plugin = runner, pages, plugin
        self._max_sequences, self._chunk_size = max_sequences, chunk_size
        self.waiting: collections.deque[Job] = collections.deque()
        self.running: list[Job] = []  # The oldest first.
        self.counters: collections.Counter[str] = collections.Counter()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    def step(self) -> None:
        self._retire()
        feeds = self._plan()
        self.counters["steps"] += bool(feeds)
        try:
            self._run(feeds)
        except Exception as error:
            for feed in feeds:
                feed.job.fail(error)
        self._retire()

    def _retire(self) -> None:
        """Free the places of jobs that have finished, failed or been cancelled."""
        for job in self.running:
            if job.finished:
                self.pages.release(job.sequence)
                self.counters["generated_tokens"] += job.generated
        self.running = [job for job in self.running if not job.finished]
        self.waiting = collections.deque(job for job in self.waiting if not job.finished)

    def _plan(self) -> list[Feed]:
        feeds, budget, place = [], self._chunk_size, 0
        while place < len(self.running) or (budget and self._admit()):
            job = self.running[place]
            if not self._make_room(job):
                break
            place += 1
            sequence = job.sequence
            count = len(sequence.tokens) - sequence.computed
            if count > 1:  # Decoding never waits for a prefill.
                count = min(count, budget)
                budget -= count
            if count:
                start = sequence.computed
                feeds.append(Feed(job, start, sequence.tokens[start : start + count]))
        return feeds

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        job = self.waiting[0]
        self._restart(job)
        if not self.pages.grow(job.sequence, len(job.sequence.tokens)):
            self.pages.release(job.sequence)
            return False
        if job.cached_tokens is None:
            job.cached_tokens = job.sequence.computed
            self.counters.update(
                sequences=1, prompt_tokens=job.prompt_tokens, cached_tokens=job.cached_tokens
            )
        self.running.append(self.waiting.popleft())
        return True

    def _restart(self, job: Job) -> None:
        sequence = job.sequence
        self.pages.release(sequence)
        sequence.long = self._runner.is_long(len(sequence.tokens))
        self.pages.reuse(sequence, job.first_wanted)

    def _make_room(self, job: Job) -> bool:
        """Find pages for a job's tokens, preempting the youngest jobs, perhaps this one."""
        sequence = job.sequence
        if sequence.long != self._runner.is_long(len(sequence.tokens)):
            self._restart(job)  # Past longrope's original context, every key changes.
        while not self.pages.grow(sequence, len(sequence.tokens)):
            victim = self.running.pop()
            self.pages.release(victim.sequence)
            self.waiting.appendleft(victim)
            self.counters["preemptions"] += 1
            if victim is job:
                return False
        return True

    def _run(self, feeds: list[Feed]) -> None:
        chunks, fed = [], []
        for feed in feeds:
            try:
                chunks.append(feed.job.sequence.chunk(feed.tokens, self._embed))
                fed.append(feed)
            except Exception as error:  # One request's picture must not fail the others.
                feed.job.fail(error)
        if not fed:
            return
        x = self._runner.forward(chunks)
        wanted: dict[bool, list[tuple[int, Job, int]]] = {False: [], True: []}
        row = 0
        for feed in fed:
            job, end = feed.job, feed.start + len(feed.tokens)
            positions = range(max(job.first_wanted, feed.start), end)
            wanted[job.reads_states] += [(row + p - feed.start, job, p) for p in positions]
            row += len(feed.tokens)
            job.sequence.computed = end
            self.pages.publish(job.sequence)
        self._deliver(self._runner.logits, x, wanted[False])
        self._deliver(self._runner.states, x, wanted[True])

    def _deliver(self, output: Any, x: Any, wanted: list[tuple[int, Job, int]]) -> None:
        for first in range(0, len(wanted), _ROWS_AT_ONCE):
            some = wanted[first : first + _ROWS_AT_ONCE]
            rows = output(x, [row for row, _, _ in some])
            for (_, job, position), row in zip(some, rows, strict=True):
                try:
                    if not job.finished:
                        job.read(position, row)
                except ModelbayError as error:
                    job.fail(error)

    def _embed(self, picture: Picture) -> np.ndarray:
        if picture.embeddings is None:
            try:
                embeddings = self._runner.embed_picture(picture.arrays)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                cause = f"its arrays do not fit the model's picture_inputs ({describe(error)})"
                raise fault(self._plugin, "preprocess_image", cause) from error
            if len(embeddings) != picture.count:
                cause = f"it counted {picture.count} tokens, but the model made {len(embeddings)}"
                raise fault(self._plugin, "preprocess_image", cause)
            picture.embeddings = embeddings
        return picture.embeddings
