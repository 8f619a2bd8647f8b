"""Requests, which are the unit of fairness, and the queue of those that have no running job."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterable

import attrs

from modelbay.engine.batching.job import Job


@attrs.define(eq=False)
class Request:
    """The jobs of one API call. However many they are, together they get one fair share."""

    priority: int
    waiting: collections.OrderedDict[Job, None]
    turn: int
    """The order within a priority: the lowest has waited longest."""
    running: list[Job] = attrs.field(factory=list)
    served: float = 0
    """The prefill cost that it has been given since it last left the queue."""
    overtaken: int = 0
    """How many later requests were admitted while there was no memory for it."""
    awaited: bytes | None = None
    """The key of a prefix that another sequence is computing, if its next job waits for one."""

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.turn


class RequestQueue:
    """The requests that have waiting jobs but no running one, in the order of admission.

    No method scans the whole queue, so a long queue does not slow the steps.
    """

    def __init__(self) -> None:
        self._ready: list[Request] = []
        self._parked: dict[bytes, set[Request]] = {}
        self._turns = itertools.count()

    def __len__(self) -> int:
        return len(self._ready)

    def first(self, count: int) -> list[Request]:
        return self._ready[:count]

    def add(self, jobs: Iterable[Job]) -> Request:
        waiting = collections.OrderedDict.fromkeys(jobs)
        request = Request(min(job.priority for job in waiting), waiting, next(self._turns))
        self.update(request)
        return request

    def update(self, request: Request, *, to_back: bool = False) -> None:
        """Call this whenever a request's jobs have changed. With `to_back`, a request that has no
        running job goes behind the others of its priority."""
        place = bisect.bisect_left(self._ready, request.rank, key=lambda each: each.rank)
        if self._ready[place : place + 1] == [request]:
            del self._ready[place]
        if request.awaited is not None and not request.waiting:
            self._parked[request.awaited].remove(request)
            request.awaited = None
        if request.waiting and not request.running and request.awaited is None:
            request.served = 0
            if to_back:
                request.turn = next(self._turns)
            bisect.insort(self._ready, request, key=lambda each: each.rank)

    def park(self, request: Request, key: bytes) -> None:
        """Set a request aside until the prefix with this key has been computed."""
        request.awaited = key
        self._parked.setdefault(key, set()).add(request)
        self.update(request)

    def wake(self, is_awaited: Callable[[bytes], bool]) -> None:
        """Requeue the parked requests whose prefix is no longer being computed."""
        for key in [key for key in self._parked if not is_awaited(key)]:
            for request in self._parked.pop(key):
                request.awaited = None
                self.update(request)
