"""Continuous batching: which tokens go through the model in the next step.

The scheduler tracks only how far each job has been computed. That one number covers decode, chunked
prefill, the prefix cache, preemption, text forced by a grammar, and speculation.

Every decoding job gets its next token, and prefill fills the time that is left. Half of it goes to
the requests that have had the least, so that a short one is answered at once, and the rest to the
oldest.

With pipeline stages, several steps are in flight. Every stage runs them in order, so a token counts
as computed, and a page as free, as soon as all later steps will find it so.
"""

import collections
import math
import time
from collections.abc import Callable, Iterable, Sequence

import attrs

from modelbay.engine.batching.admission import Admission, too_large
from modelbay.engine.batching.job import Job
from modelbay.engine.batching.kv_cache import KVCacheManager
from modelbay.engine.batching.pacing import PrefillCostModel
from modelbay.engine.batching.pictures import PictureEncoder
from modelbay.engine.batching.queue import Request
from modelbay.engine.batching.speculation import Features, Proposer
from modelbay.engine.batching.stepper import PendingStep, ScheduledChunk, Stepper
from modelbay.errors import WorkerLostError
from modelbay.loading.budget import Budget
from modelbay.loading.options import Options
from modelbay.manifest import LOGITS

COUNTERS = (
    "steps", "sequences", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions",
    "draft_tokens", "accepted_draft_tokens", "accepted_branches",
)  # fmt: skip
LOGITS_BYTES = 64 << 20
"""The most that a step's logits may take, beyond one row for each sequence."""
_POLL_SECONDS = 0.001
_OVERRUN = 1.15
"""A chunk may exceed its allowed cost by this factor, rather than leave a few tokens over."""


@attrs.define(eq=False)
class _Batch:
    """A step, from its planning to its result."""

    spare_rows: int
    """How many more rows of logits fit in `LOGITS_BYTES`."""
    chunks: dict[Job, ScheduledChunk] = attrs.field(factory=dict)
    decoding: set[Job] = attrs.field(factory=set)
    several_requests: bool = False
    has_replies: bool = False
    """Whether a reply's first or next token waits for the step."""
    decode_cost: float = 0
    prefill_cost: float = 0
    prefill_tokens: int = 0
    pending: PendingStep = attrs.field(factory=PendingStep)
    begun_at: float = 0
    submitted_at: float = 0


@attrs.define(eq=False)
class _Batches:
    """The unfinished batches: the one being planned, and those in flight."""

    proposer: Proposer | None
    planned: _Batch | None = None
    in_flight: collections.deque[_Batch] = attrs.field(factory=collections.deque)

    def are_running(self, job: Job) -> bool:
        return any(job in batch.chunks for batch in self.in_flight)

    def drop(self, job: Job) -> None:
        """Discard a job's chunks in these batches, because its state has been freed."""
        if self.planned:
            self.planned.chunks.pop(job, None)
        for batch in self.in_flight:
            if chunk := batch.chunks.get(job):
                for each in (chunk, *chunk.forks):
                    each.valid = False
        if self.proposer:
            self.proposer.forget(job.sequence)


class Scheduler:
    """Plans, submits and finishes steps. Only the engine's thread may change it."""

    def __init__(
        self,
        stepper: Stepper,
        options: Options,
        budget: Budget,
        proposer: Proposer | None,
        pictures: PictureEncoder,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.stepper, self._options, self._proposer = stepper, options, proposer
        self._cache, self._clock = KVCacheManager(budget), clock
        self._batches, self._pictures = _Batches(proposer), pictures
        self._in_flight = self._batches.in_flight
        self._jobs = Admission(
            self._cache, options, budget.context, stepper.runner.is_long, self._batches.drop
        )
        self._counters = self._jobs.counters
        self._stages = stages = options.pipeline_parallel_stages
        self._depth = stages + (stages > 1)  # With one more, no stage waits for this thread.
        self._chunk_size = math.ceil(options.prefill_chunk_size / stages)
        self._costs = PrefillCostModel(budget, budget.hidden_size, self._chunk_size)
        self._spare_rows = LOGITS_BYTES // (4 * stepper.runner.vocab_size)
        self._failed: collections.deque[Job] = collections.deque()  # Any thread may add to it.
        self._changed: dict[Job, None] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs.waiting or self._jobs.running or self._in_flight)

    def metrics(self) -> dict[str, int]:
        """Counters and gauges. Any thread may call this."""
        return {
            **{f"{name}_total": self._counters[name] for name in COUNTERS},
            "sequences_running": len(self._jobs.running),
            "sequences_waiting": len(self._jobs.waiting),
            **self._cache.metrics(),
            **self._pictures.metrics(),
        }

    def add(self, jobs: Sequence[Job]) -> None:
        """Queue the jobs of one request."""
        self._jobs.add(jobs)
        for job in jobs:
            job.on_failure = self._failed.append
            if job.finished:
                self._failed.append(job)

    def step(self) -> None:
        """Begin as many steps as may be in flight, and finish the oldest."""
        self._resume()
        self._pictures.collect()
        self._retire_failed()
        while len(self._in_flight) < self._depth and (batch := self._schedule()).chunks:
            self._counters["steps"] += 1
            if not _attempt(self._begin, batch):
                break
        self._batches.planned = None
        if self._in_flight:
            _attempt(self._finish, batch := self._in_flight.popleft())
            self._retire(batch.chunks)
        elif self._pictures.are_awaited_by(self._jobs.running):
            self._pictures.wait()
        elif self._jobs.running:  # Every job waits for something that `Job.resume` polls.
            time.sleep(_POLL_SECONDS)
        self._retire_failed()
        self._pictures.collect()

    def reset(self) -> None:
        """Start afresh after the runner has lost its state. Every job must have ended first."""
        self._in_flight.clear()
        self._batches.planned = None
        self._retire_failed()
        self._retire([*self._jobs.running, *self._jobs.waiting])
        self._changed = {}
        self._cache.clear()

    def take_changed(self) -> list[Job]:
        """The jobs that may have an update, or have ended, since the last call."""
        changed, self._changed = self._changed, {}
        return list(changed)

    def _retire(self, jobs: Iterable[Job]) -> None:
        """Mark the jobs as changed, and free those that have finished."""
        for job in list(jobs):
            self._changed[job] = None
            if job.finished:
                self._jobs.remove(job)

    def _retire_failed(self) -> None:
        self._retire([self._failed.popleft() for _ in range(len(self._failed))])

    def _resume(self) -> None:
        for job in list(self._jobs.running):
            if not self._batches.are_running(job):
                before = job.generated
                job.resume()
                if job.generated > before or job.finished:
                    self._counters["generated_tokens"] += job.generated - before
                    self._retire([job])

    def _schedule(self) -> _Batch:
        batch = self._batches.planned = _Batch(self._spare_rows)
        prefilling = self._schedule_decodes(batch)
        if prefilling or self._jobs.waiting:
            self._schedule_prefills(batch, prefilling)
        return batch

    def _schedule_decodes(self, batch: _Batch) -> list[Request]:
        """Add a chunk for each decoding job. Returns the requests with jobs still in prefill."""
        jobs, prefilling = self._jobs, []
        # The decodes are spread over as many steps as there are pipeline stages.
        places = min(len(jobs.running) + len(jobs.waiting), self._options.max_num_sequence)
        most = math.ceil(places / self._stages)
        # After a rejected draft, a recurrent model recomputes the accepted ones in its next decode.
        longest = 1 + (self._options.spec_draft_length if self._proposer else 0)
        for job, request in list(jobs.running.items()):
            sequence = job.sequence
            start, stop = sequence.computed, len(sequence.tokens)
            if job not in jobs.running or job.finished or start >= stop:
                continue
            if not jobs.fits_as_cached(sequence, stop):
                jobs.restart(job)
            elif stop - start > (longest if job.generated else 1):
                prefilling.append(request)
            elif len(batch.chunks) >= most or not self._pictures.are_ready(job):
                continue
            elif self._reserve(batch, job, stop):
                batch.chunks[job] = ScheduledChunk(job, start, sequence.tokens[start:])
                batch.decode_cost += self._costs.cost(start, stop - start)
        return prefilling

    def _schedule_prefills(self, batch: _Batch, prefilling: list[Request]) -> None:
        requests = list(dict.fromkeys([*prefilling, *self._jobs.candidates()]))
        replying = {request for job, request in self._jobs.running.items() if job.generated}
        batch.decoding = set(batch.chunks)
        batch.several_requests = len(replying.union(requests)) > 1
        batch.has_replies = bool(replying or batch.chunks)
        for request in sorted(requests, key=lambda each: (each.priority, each.served, each.turn)):
            self._add_prefill(batch, request, share=0.5)
        for request in sorted(requests, key=lambda each: each.rank):
            self._add_prefill(batch, request, share=1)

    def _add_prefill(self, batch: _Batch, request: Request, share: float) -> None:
        """Add a request's prompts in order, until `share` of the step's prefill is used."""
        running = [job for job in reversed(request.running) if job not in batch.decoding]
        while True:
            tokens = math.ceil(share * self._chunk_size) - batch.prefill_tokens
            cost = share * self._allowance(batch) - batch.prefill_cost
            if tokens <= 0 or cost <= 0:
                return
            if (job := running.pop() if running else self._jobs.admit(request)) is None:
                return
            if job in self._jobs.running and not job.finished and self._pictures.are_ready(job):
                request.served += self._extend(batch, job, tokens, cost)

    def _allowance(self, batch: _Batch) -> float:
        if self._options.max_num_sequence == 1:
            return math.inf  # Nobody can be served before this prompt's reply has ended.
        shared = batch.has_replies and batch.several_requests
        return self._costs.allowance(batch.decode_cost, shared)

    def _extend(self, batch: _Batch, job: Job, tokens: int, cost: float) -> float:
        """Add up to `tokens` of a job's tokens, for about `cost` at most. Returns their cost."""
        sequence, earlier = job.sequence, batch.chunks.get(job)
        start = earlier.stop if earlier else sequence.computed
        count = min(len(sequence.tokens) - start, tokens)
        if self._costs.cost(start, count) > _OVERRUN * cost:
            count = min(count, self._costs.tokens_for(cost, start))
        # Each row from `first_row` on uses up a spare row of logits. A job's first row is free.
        wants_logits = job.entry_point == LOGITS
        first_row = max(job.first_wanted, sequence.computed) + 1 if wants_logits else math.inf
        stop = int(min(start + count, max(first_row, start) + max(batch.spare_rows, 0)))
        stop = sequence.cut_at_or_after(stop)
        if stop <= start or not self._reserve(batch, job, stop):
            return 0
        batch.chunks[job] = ScheduledChunk(
            job, sequence.computed, sequence.tokens[sequence.computed : stop]
        )
        batch.spare_rows -= int(max(stop - max(first_row, start), 0))
        batch.prefill_tokens += stop - start
        batch.prefill_cost += (cost := self._costs.cost(start, stop - start))
        batch.has_replies |= stop == len(sequence.tokens)
        return cost

    def _reserve(self, batch: _Batch, job: Job, stop: int) -> bool:
        """Allocate KV cache for a job's chunk, by preempting others or else the job itself."""
        while not self._cache.reserve(job.sequence, stop):
            victim = self._jobs.preemption_victim()
            if victim is not job:
                self._jobs.preempt(victim)
                continue
            if self._batches.are_running(job) or job in batch.chunks:
                pass  # Committing that chunk frees the pages and slots behind it.
            elif len(self._jobs.running) == 1:
                job.fail(too_large())
            else:
                self._jobs.preempt(job)
            return False
        return True

    def _add_drafts(self, proposer: Proposer, batch: _Batch) -> None:
        """Append draft tokens to the decoding chunks, and add a fork for each other branch."""
        wanted, rows = {}, batch.spare_rows
        for job, chunk in batch.chunks.items():
            count = int(min(self._options.spec_draft_length, job.remaining_tokens - 1, rows))
            at_end = job.generated and chunk.stop == len(job.sequence.tokens)
            if at_end and count > 0 and self._jobs.fits_as_cached(job.sequence, chunk.stop + count):
                wanted[job.sequence] = count
                rows -= count
        drafts = proposer.propose(wanted, len(batch.chunks)) if wanted else {}
        for job, chunk in batch.chunks.items():
            if (draft := drafts.get(job.sequence)) is None or not (count := len(draft.chain)):
                continue
            if not self._cache.reserve(job.sequence, chunk.stop + count, count):
                continue
            for place, token in draft.branches:
                tokens = [*chunk.tokens, *draft.chain[:place], token]
                fork = ScheduledChunk(job, chunk.start, tokens, drafted=place + 1)
                if state := self._cache.fork(job.sequence, fork.stop):
                    fork.state = state
                    chunk.forks.append(fork)
            batch.decode_cost += self._costs.cost(chunk.stop, count)
            chunk.tokens += draft.chain
            chunk.drafted = count

    def _begin(self, batch: _Batch) -> None:
        batch.begun_at = self._clock()
        if self._proposer:
            self._add_drafts(self._proposer, batch)
        for job, chunk in batch.chunks.items():
            chunk.state = self._cache.advance(job.sequence, chunk.stop, chunk.drafted)
        batch.submitted_at = self._clock()
        batch.pending = self.stepper.begin(list(batch.chunks.values()))
        self._in_flight.append(batch)

    def _finish(self, batch: _Batch) -> None:
        before = sum(job.generated for job in batch.chunks)
        self.stepper.finish(batch.pending)
        self._counters["generated_tokens"] += sum(job.generated for job in batch.chunks) - before
        if batch.prefill_cost:
            seconds = self._clock() - batch.begun_at
            self._costs.observe(batch.prefill_cost + batch.decode_cost, seconds)
        elif self._proposer:
            stepped = batch.pending.chunks
            rows, forks = sum(len(c.tokens) for c in stepped), sum(len(c.forks) for c in stepped)
            self._proposer.note_step(rows, forks, self._clock() - batch.submitted_at)
        features = {}
        for job, chunk in batch.chunks.items():
            if not chunk.valid or job.error:
                continue
            right = self._accept_drafts(chunk) if chunk.drafted else chunk
            self._cache.commit(job.sequence, chunk.stop)
            if right.features is not None and not job.finished:
                count = len(right.tokens) - right.rejected()
                features[job.sequence] = Features(right.start, right.features[:count])
        if self._proposer:
            self._proposer.read_features(features)

    def _accept_drafts(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """Roll back the rejected drafts. Returns the chunk, or its fork if that was accepted."""
        sequence = chunk.job.sequence
        right = next((fork for fork in chunk.forks if not fork.rejected()), chunk)
        adopted = self._cache.join(sequence, None if right is chunk else right.state)
        self._cache.roll_back(sequence, right.stop if adopted else chunk.stop - chunk.rejected())
        self._counters["draft_tokens"] += chunk.drafted + len(chunk.forks)
        self._counters["accepted_draft_tokens"] += right.drafted - right.rejected()
        self._counters["accepted_branches"] += right is not chunk
        return right


def _attempt(work: Callable[[_Batch], None], batch: _Batch) -> bool:
    """Run `work`, and return whether it succeeded. An error fails only this batch's jobs, but the
    loss of a worker is raised."""
    try:
        work(batch)
    except WorkerLostError:
        raise
    except Exception as error:
        for job in batch.chunks:
            job.fail(error)
        return False
    return True
