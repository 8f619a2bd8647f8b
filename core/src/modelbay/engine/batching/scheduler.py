"""Continuous batching: which tokens go through the model in the next step.

A job is only ever "computed up to here". That one idea covers decoding, chunked prefill, the
prefix cache, preemption, forced text and speculation.

With stages, several steps are in flight. Every stage takes them in order, so a token counts as
computed, and a page as free, from the moment that all later steps will find it so.
"""

import collections
import math
import time
from collections.abc import Callable
from typing import Any

from modelbay.cluster.errors import WorkerLostError
from modelbay.engine.batching.job import Job
from modelbay.engine.batching.pages import PagePool
from modelbay.engine.batching.speculation import Proposer
from modelbay.engine.batching.stepper import PendingStep, ScheduledChunk, Stepper
from modelbay.engine.budget import Budget
from modelbay.engine.options import Options

COUNTERS = (
    "steps", "sequences", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions",
    "draft_tokens", "accepted_draft_tokens",
)  # fmt: skip
_LOGITS_BYTES = 64 << 20
_POLL_SECONDS = 0.001


class Scheduler:
    def __init__(
        self,
        stepper: Stepper,
        pages: PagePool,
        options: Options,
        budget: Budget,
        proposer: Proposer | None,
    ) -> None:
        self.stepper, self.pages, self._proposer = stepper, pages, proposer
        self._options, self._context = options, budget.context
        self.waiting: collections.deque[Job] = collections.deque()
        self.running: list[Job] = []  # The oldest first.
        self.counters: collections.Counter[str] = collections.Counter()
        self._stages = stages = options.pipeline_parallel_stages
        self._depth = stages + (stages > 1)  # With one more, no stage waits for this thread.
        self._in_flight: collections.deque[tuple[list[ScheduledChunk], PendingStep]] = (
            collections.deque()
        )

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._in_flight)

    def step(self) -> None:
        """Begin as many steps as may be in flight, and finish the oldest."""
        generated = sum(job.generated for job in self.running)
        for job in self.running:
            job.resume()
        self.counters["generated_tokens"] += sum(job.generated for job in self.running) - generated
        self._retire()
        while len(self._in_flight) < self._depth and (chunks := self._plan()):
            self.counters["steps"] += 1
            if not _attempt(self._begin, chunks):
                break
        if self._in_flight:
            _attempt(self._finish, *self._in_flight.popleft())
        elif self.running:  # Each of them waits for its grammar.
            time.sleep(_POLL_SECONDS)
        self._retire()

    def _retire(self) -> None:
        """Free the places of jobs that have finished, failed or been cancelled."""
        # Another thread may cancel a job at any moment, so each is looked at just once.
        for job in [job for job in self.running if job.finished]:
            self.running.remove(job)
            self._release(job)
        self.waiting = collections.deque(job for job in self.waiting if not job.finished)

    def _plan(self) -> list[ScheduledChunk]:
        # A step takes one stage's share of the prompts and of the replies.
        chunks, budget, place = [], math.ceil(self._options.prefill_chunk_size / self._stages), 0
        places = min(len(self.running) + len(self.waiting), self._options.max_num_sequence)
        rows = _LOGITS_BYTES // (4 * self.stepper.runner.vocab_size)
        replies = math.ceil(places / self._stages)
        while place < len(self.running) or (budget and self._admit()):
            job = self.running[place]
            if not self._make_room(job):
                break
            place += 1
            start, tokens = job.sequence.computed, job.sequence.tokens
            if (count := len(tokens) - start) > 1:  # Decoding never waits for a prefill.
                if not job.reads_states:
                    unread = max(job.first_wanted - start, 0)
                    count = min(count, unread + max(rows, 1))
                    rows -= max(count - unread, 0)
                count = job.sequence.cut_at_or_after(start + min(count, budget)) - start
                budget = max(budget - count, 0)
            elif count:
                count, replies = int(replies > 0), replies - 1
            if count and not job.finished:
                chunks.append(ScheduledChunk(job, start, tokens[start : start + count]))
        return chunks

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._options.max_num_sequence:
            return False
        job = self.waiting[0]
        self._restart(job)
        if not self.pages.grow(job.sequence, len(job.sequence.tokens)):
            self._release(job)
            return False
        if job.cached_tokens is None:
            job.cached_tokens = job.sequence.computed
            self.counters.update(
                sequences=1, prompt_tokens=job.prompt_tokens, cached_tokens=job.cached_tokens
            )
        self.running.append(self.waiting.popleft())
        return True

    def _release(self, job: Job) -> None:
        self.pages.release(job.sequence)
        for chunk in (
            chunk for chunks, _ in self._in_flight for chunk in chunks if chunk.job is job
        ):
            chunk.valid = False
        if self._proposer:
            self._proposer.forget(job.sequence)

    def _restart(self, job: Job) -> None:
        """Compute a job anew, from whatever the prefix cache has of it."""
        self._release(job)
        sequence, sink = job.sequence, self._options.attention_sink_size
        if sink is not None and (excess := len(sequence.tokens) - self._context) > 0:
            sink = max(sink, sequence.kept)
            # Whole half windows go, so that the next turn of a chat is cut at the same place.
            half = max(1, (self._context - sink) // 2)
            sequence.drop(sink, sink + math.ceil(excess / half) * half)
        sequence.long = self.stepper.runner.is_long(len(sequence.tokens))
        self.pages.reuse(sequence, job.first_wanted)

    def _fits_as_cached(self, job: Job, length: int) -> bool:
        """Past the window, or longrope's original context, every cached key changes."""
        return length <= self._context and job.sequence.long == self.stepper.runner.is_long(length)

    def _make_room(self, job: Job) -> bool:
        """Find pages for a job's tokens, preempting the youngest jobs, perhaps this one."""
        if not self._fits_as_cached(job, len(job.sequence.tokens)):
            self._restart(job)
        while not self.pages.grow(job.sequence, len(job.sequence.tokens)):
            victim = self.running.pop()
            self._release(victim)
            self.waiting.appendleft(victim)
            self.counters["preemptions"] += 1
            if victim is job:
                return False
        return True

    def _add_drafts(self, proposer: Proposer, chunks: list[ScheduledChunk]) -> None:
        wanted = {}
        for chunk in chunks:
            job, length = chunk.job, chunk.start + len(chunk.tokens)
            count = int(min(self._options.spec_draft_length, job.room - 1))
            at_end = job.generated and length == len(job.sequence.tokens)
            if at_end and count > 0 and self._fits_as_cached(job, length + count):
                wanted[job.sequence] = count
        drafts = proposer.propose(wanted)
        for chunk in chunks:
            sequence = chunk.job.sequence
            draft = drafts.get(sequence, [])
            if draft and self.pages.grow(sequence, len(sequence.tokens) + len(draft)):
                chunk.tokens += draft
                chunk.drafted = len(draft)

    def _begin(self, chunks: list[ScheduledChunk]) -> None:
        if self._proposer:
            self._add_drafts(self._proposer, chunks)
        self._in_flight.append((chunks, self.stepper.begin(chunks)))
        for chunk in chunks:
            if chunk.valid:
                chunk.job.sequence.computed = chunk.start + len(chunk.tokens) - chunk.drafted

    def _finish(self, chunks: list[ScheduledChunk], pending: PendingStep) -> None:
        before = sum(chunk.job.generated for chunk in chunks)
        self.stepper.finish(pending)
        self.counters["generated_tokens"] += sum(chunk.job.generated for chunk in chunks) - before
        for chunk in chunks:
            if not chunk.valid or chunk.job.error:
                continue
            sequence, rejected = chunk.job.sequence, chunk.rejected()
            sequence.computed += chunk.drafted
            self.pages.roll_back(sequence, sequence.computed - rejected)
            self.pages.publish(sequence)
            self.counters["draft_tokens"] += chunk.drafted
            self.counters["accepted_draft_tokens"] += chunk.drafted - rejected


def _attempt(work: Callable[..., None], chunks: list[ScheduledChunk], *more: Any) -> bool:
    """A failure ends the jobs of this step; only the loss of a worker ends the engine."""
    try:
        work(chunks, *more)
    except WorkerLostError:
        raise
    except Exception as error:
        for chunk in chunks:
            chunk.job.fail(error)
        return False
    return True
