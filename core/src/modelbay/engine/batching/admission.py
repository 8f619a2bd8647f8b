"""Which jobs hold a place and memory, and which must give theirs up."""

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
"""So many waiting requests may fail to fit in one step before the search ends."""


class Admission:
    def __init__(
        self,
        cache: KVCacheManager,
        options: Options,
        context: int,
        is_long: Callable[[int], bool],
        on_release: Callable[[Job], None],
    ) -> None:
        self._cache, self._context, self._is_long = cache, context, is_long
        self._places, self._sink = options.max_num_sequence, options.attention_sink_size
        self._ahead, self._on_release = options.prefill_chunk_size, on_release
        self.running: dict[Job, Request] = {}
        """The oldest first."""
        self.waiting: dict[Job, Request] = {}
        self.counters: collections.Counter[str] = collections.Counter()
        self._queue = RequestQueue()
        self._priorities: dict[Sequence, int] = {}
        self._refused: list[Request] = []

    def add(self, jobs: Iterable[Job]) -> None:
        request = self._queue.add(jobs)
        self.waiting |= dict.fromkeys(request.waiting, request)

    def remove(self, job: Job) -> None:
        """Of a job that has finished, failed or been cancelled."""
        if job in self.running:
            request = self._release(job)
            self._queue.update(request, to_back=True)
        elif job in self.waiting:
            request = self.waiting.pop(job)
            del request.waiting[job]
            self._queue.update(request)

    def candidates(self) -> list[Request]:
        """Begin a step's admissions: the requests whose next job may be admitted in it."""
        self._refused = []
        self._queue.wake(self._cache.is_computing)
        active = dict.fromkeys(each for each in self.running.values() if each.waiting)
        return [*self._queue.first(self._places - len(self.running) + _MOST_REFUSALS), *active]

    def admit(self, request: Request) -> Job | None:
        """Start the request's next job, if need be in the place of one that has less right."""
        if not self._may_try(request):
            return None
        job = next(iter(request.waiting))
        if len(self.running) >= self._places and not self._victim_for(request):
            if not request.running:
                self._refused.append(request)
            return None
        if not self._fit_to_context(job):
            return None
        sequence = job.sequence
        awaited = self._cache.worth_waiting_for(sequence, job.first_wanted)
        if awaited and self._priorities[awaited[1]] <= request.priority:
            self._queue.park(request, awaited[0])
            return None
        while len(self.running) >= self._places or not self._cache.admit(
            sequence, job.first_wanted, self._ahead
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
        """The job will be computed anew, from whatever the prefix cache then has of it."""
        request = self.waiting[job] = self._release(job)
        request.waiting[job] = None
        request.waiting.move_to_end(job, last=False)
        self._queue.update(request)

    def least_entitled(self) -> Job:
        """The youngest of the running jobs with the worst priority."""
        return max(reversed(self.running), key=lambda job: self.running[job].priority)

    def fits_as_cached(self, sequence: Sequence, length: int) -> bool:
        """Past the context, or longrope's original one, every cached key changes."""
        return length <= self._context and sequence.long == self._is_long(length)

    def _may_try(self, request: Request) -> bool:
        if not request.waiting or request.awaited is not None or request in self._refused:
            return False
        if len(self._refused) >= _MOST_REFUSALS:
            return False
        # A large request that finds no memory lets small ones pass, but not for ever.
        for refused in self._refused:
            if refused.running or refused.priority > request.priority:
                continue
            passes = refused.priority == request.priority and refused.overtaken < self._places
            if request.running or not passes:
                return False
        # Every request gets a first place before any gets a further one.
        if request.running and (first := self._queue.first(1)):
            crowded = len(self.running) + len(self._queue) >= self._places
            return not crowded or request.priority < first[0].priority
        return True

    def _victim_for(self, request: Request) -> Job | None:
        """A job of worse priority, or of a request that has more than its share of places."""
        if not self.running:
            return None
        other = max(
            reversed(self.running.values()), key=lambda each: (each.priority, len(each.running))
        )
        if (other.priority, len(other.running)) > (request.priority, len(request.running) + 1):
            return other.running[-1]
        return None

    def _fit_to_context(self, job: Job) -> bool:
        sequence = job.sequence
        if self._sink is not None and (excess := len(sequence.tokens) - self._context) > 0:
            sink = max(self._sink, sequence.kept)
            if sink >= self._context:
                job.fail(_no_room_beside(sink, self._context))
                return False
            # Whole half windows go, so that the next turn of a chat is cut at the same place.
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
