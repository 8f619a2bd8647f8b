"""Admission and preemption: which jobs run and hold KV cache, and which must wait."""

import collections
import math
from collections.abc import Callable, Iterable

from modelbay.engine.batching.job import Job
from modelbay.engine.batching.kv_cache import KVCacheManager
from modelbay.engine.batching.queue import Request, RequestQueue
from modelbay.engine.batching.sequence import Sequence
from modelbay.errors import ModelbayError, RequestError
from modelbay.loading.options import Options

_MOST_REFUSALS = 4
"""A step stops trying to admit waiting requests after this many have failed to fit."""


class Admission:
    """Moves jobs between `waiting` and `running`, within `max_num_sequence` and the KV cache."""

    def __init__(
        self,
        cache: KVCacheManager,
        options: Options,
        context: int,
        is_long: Callable[[int], bool],
        on_release: Callable[[Job], None],
    ) -> None:
        self._cache, self._context, self._is_long = cache, context, is_long
        self._max_running, self._sink = options.max_num_sequence, options.attention_sink_size
        self._chunk_size, self._on_release = options.prefill_chunk_size, on_release
        self.running: dict[Job, Request] = {}
        """The running jobs with their requests, oldest first."""
        self.waiting: dict[Job, Request] = {}
        self.counters: collections.Counter[str] = collections.Counter()
        self._queue = RequestQueue()
        self._priorities: dict[Sequence, int] = {}
        self._refused: list[Request] = []

    def add(self, jobs: Iterable[Job]) -> None:
        request = self._queue.add(jobs)
        self.waiting |= dict.fromkeys(request.waiting, request)

    def remove(self, job: Job) -> None:
        """Drop a job that has finished, failed or been cancelled."""
        if job in self.running:
            request = self._release(job)
            self._queue.update(request, to_back=True)
        elif job in self.waiting:
            request = self.waiting.pop(job)
            del request.waiting[job]
            self._queue.update(request)

    def candidates(self) -> list[Request]:
        """Begin a step's admissions, and return the requests that may get a job admitted."""
        self._refused = []
        self._queue.wake(self._cache.is_computing)
        active = dict.fromkeys(each for each in self.running.values() if each.waiting)
        return [*self._queue.first(self._max_running - len(self.running) + _MOST_REFUSALS), *active]

    def admit(self, request: Request) -> Job | None:
        """Start the request's next job, preempting others if it outranks them.

        Returns the job, or `None` if it has to wait or has failed.
        """
        if not self._may_try(request):
            return None
        job = next(iter(request.waiting))
        if len(self.running) >= self._max_running and not self._victim_for(request):
            if not request.running:
                self._refused.append(request)
            return None
        if not self._fit_to_context(job):
            return None
        sequence = job.sequence
        awaited = self._cache.prefix_being_computed(sequence, job.first_wanted)
        if awaited and self._priorities[awaited[1]] <= request.priority:
            self._queue.park(request, awaited[0])
            return None
        while len(self.running) >= self._max_running or not self._cache.admit(
            sequence, job.first_wanted, self._chunk_size
        ):
            if not self.running:
                job.fail(too_large())
                return None
            if (victim := self._victim_for(request)) is None:
                self._refused.append(request)
                return None
            self.preempt(victim)
        self._start(job, request)
        return job

    def preempt(self, job: Job) -> None:
        self.counters["preemptions"] += 1
        self.restart(job)

    def restart(self, job: Job) -> None:
        """Free a running job's state and queue it again, ahead of its request's other jobs.

        It is later recomputed from whatever the prefix cache still has of it.
        """
        request = self.waiting[job] = self._release(job)
        request.waiting[job] = None
        request.waiting.move_to_end(job, last=False)
        self._queue.update(request)

    def preemption_victim(self) -> Job:
        """The youngest of the running jobs with the worst priority."""
        return max(reversed(self.running), key=lambda job: self.running[job].priority)

    def fits_as_cached(self, sequence: Sequence, length: int) -> bool:
        """Whether the sequence can grow to `length` without recomputing its KV cache.

        Past the context, or past longrope's original context, every cached key changes.
        """
        return length <= self._context and sequence.long == self._is_long(length)

    def _may_try(self, request: Request) -> bool:
        """Whether it is fair to the other waiting requests to admit a job of this one now."""
        if not request.waiting or request.awaited is not None or request in self._refused:
            return False
        if len(self._refused) >= _MOST_REFUSALS:
            return False
        # Small requests may overtake a large one that does not fit, but only so often.
        for refused in self._refused:
            if refused.running or refused.priority > request.priority:
                continue
            passes = refused.priority == request.priority and refused.overtaken < self._max_running
            if request.running or not passes:
                return False
        # Every request gets one running job before any gets a second.
        if request.running and (first := self._queue.first(1)):
            crowded = len(self.running) + len(self._queue) >= self._max_running
            return not crowded or request.priority < first[0].priority
        return True

    def _victim_for(self, request: Request) -> Job | None:
        """A job to preempt for `request`: one of worse priority, or of a request that runs at least
        two jobs more."""
        if not self.running:
            return None
        other = max(
            reversed(self.running.values()), key=lambda each: (each.priority, len(each.running))
        )
        if (other.priority, len(other.running)) > (request.priority, len(request.running) + 1):
            return other.running[-1]
        return None

    def _fit_to_context(self, job: Job) -> bool:
        """With attention sinks, drop the tokens that overflow the context. Also choose the rope
        factors. Returns false if the job has failed."""
        sequence = job.sequence
        if self._sink is not None and (excess := len(sequence.tokens) - self._context) > 0:
            sink = max(self._sink, sequence.system_tokens)
            if sink >= self._context:
                job.fail(_no_room_beside(sink, self._context))
                return False
            # Drop in units of half a window, so that a chat's next turn is cut at the same place.
            half = max(1, (self._context - sink) // 2)
            sequence.drop(sink, sink + math.ceil(excess / half) * half)
        sequence.use_long_rope(self._is_long(len(sequence.tokens)))
        return True

    def _start(self, job: Job, request: Request) -> None:
        del request.waiting[job], self.waiting[job]
        request.running.append(job)
        request.overtaken = 0
        self.running[job], self._priorities[job.sequence] = request, request.priority
        self._queue.update(request)
        for refused in self._refused:
            refused.overtaken += 1
        if job.cached_tokens is None:
            job.cached_tokens = job.sequence.computed
            self.counters.update(
                sequences=1, prompt_tokens=job.prompt_tokens, cached_tokens=job.cached_tokens
            )

    def _release(self, job: Job) -> Request:
        request = self.running.pop(job)
        request.running.remove(job)
        del self._priorities[job.sequence]
        self._cache.release(job.sequence)
        self._on_release(job)
        return request


def too_large() -> ModelbayError:
    return RequestError(
        "The KV cache has no room for this prompt's pictures, each of which is read in one step. "
        "Send smaller pictures, or raise prefill_chunk_size or max_total_seq_length."
    )


def _no_room_beside(kept: int, context: int) -> ModelbayError:
    return RequestError(
        f"The system prompt has {kept} tokens, and leaves no room in the context of {context}. "
        "Shorten it, or choose a larger context_window_size.",
        code="context_length_exceeded",
    )
