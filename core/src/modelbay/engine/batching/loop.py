"""The engine's thread, which runs the scheduler. Any other thread may submit or cancel jobs."""

import re
import threading
import weakref
from collections.abc import Callable, Sequence

import attrs

from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.errors import ModelbayError, WorkerLostError, describe
from modelbay.runtime.threads import ThreadPool
from modelbay.system import native, resources

_CLOSED = "The engine is closed. Create a new one."
_FORKED = (
    "This engine was created in another process, and its threads do not survive a fork. Create "
    "the engine after the fork, or let the processes share one `modelbay serve`."
)
_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()

RequestEvent = list[Update] | ModelbayError | None
"""What a request receives: its jobs' updates, an error that ends it, or `None` once it is done."""


@attrs.define(eq=False)
class Ticket:
    """A request's jobs, and where their events go. `deliver` runs on the engine's thread."""

    jobs: Sequence[Job]
    deliver: Callable[[RequestEvent], object]
    stream: bool
    """If false, all updates are delivered together at the end, so the caller wakes only then."""
    pending: list[Update] = attrs.field(factory=list)
    unfinished: int = 0


def cancel(jobs: Sequence[Job]) -> None:
    """Fail the unfinished jobs. The scheduler frees them before the next step."""
    for job in jobs:
        if not job.finished:
            job.fail(ModelbayError("The request was aborted."))


class Loop:
    """Steps the scheduler on its own thread, and delivers each request's events.

    `restart` starts new workers after one was lost.
    """

    def __init__(self, scheduler: Scheduler, threads: int, restart: Callable[[], None]) -> None:
        self.scheduler: Scheduler | None = scheduler
        self._wake = threading.Condition()
        self._arrived: list[Ticket] = []
        self._tickets: dict[Job, Ticket] = {}  # A job stays until its end has been reported.
        self._closed = self._forked = False
        self._loss: WorkerLostError | None = None
        self._pool = ThreadPool(threads)
        self._thread = threading.Thread(
            target=self._serve, args=[restart], name="modelbay-engine", daemon=True
        )
        self._thread.start()
        _loops.add(self)

    def check_process(self) -> None:
        """Raise in a forked copy of the process, where any of the engine's locks may be held."""
        if self._forked:
            raise ModelbayError(_FORKED)

    def submit(self, ticket: Ticket) -> None:
        self.check_process()
        with self._wake:
            if self._closed:
                raise ModelbayError(_CLOSED)
            self._arrived.append(ticket)
            self._wake.notify()

    def live_scheduler(self) -> Scheduler:
        if (scheduler := self.scheduler) is None:
            raise ModelbayError(_CLOSED)
        return scheduler

    def metrics(self) -> dict[str, int]:
        self.check_process()
        metrics = self.live_scheduler().metrics()
        metrics["sequences_waiting"] += sum(len(ticket.jobs) for ticket in self._arrived)
        return metrics

    def check_workers(self) -> None:
        """Raise if a worker has been lost, and no request has started new ones yet."""
        if loss := self._loss:
            raise WorkerLostError(loss.cause)

    def lose(self, loss: WorkerLostError) -> None:
        """Report a lost worker. Requests in flight fail, and the next one starts new workers."""
        self._loss = self._loss or loss

    def close(self) -> None:
        if self._forked:  # The threads and the workers are the parent's.
            return
        with self._wake:
            scheduler, self._closed = self.scheduler, True
            self._wake.notify()
        if scheduler is not None:
            scheduler.stepper.runner.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _leave_to_parent(self) -> None:
        """In a forked child, fail the open requests, which would otherwise wait for ever."""
        self._forked = True
        for ticket in dict.fromkeys([*self._tickets.values(), *self._arrived]):
            ticket.deliver(ModelbayError(_FORKED))
        self._tickets, self._arrived = {}, []

    def _serve(self, restart: Callable[[], None]) -> None:
        reason = ModelbayError("The engine was closed before the reply was complete.")
        try:
            with self._pool.attached():
                while self._wait_for_work():
                    if self._loss:
                        self._recover(self._loss, restart)
                    else:
                        self._step()
        except Exception as error:
            reason = _explained(error)
        finally:
            with self._wake:
                self._closed = True
            for ticket in dict.fromkeys([*self._tickets.values(), *self._arrived]):
                ticket.deliver(reason)
            self._tickets, self._arrived = {}, []
            self.live_scheduler().stepper.runner.close()
            self._pool.close()
            self.scheduler = None  # Frees the weights and the KV cache.

    def _wait_for_work(self) -> bool:
        """Block until there is work. Returns false once the engine is closed."""
        scheduler = self.live_scheduler()
        with self._wake:
            self._wake.wait_for(lambda: self._closed or self._arrived or scheduler.busy)
            return not self._closed

    def _step(self) -> None:
        scheduler = self.live_scheduler()
        self._take_arrivals(scheduler)
        try:
            scheduler.step()
        except WorkerLostError as loss:
            self.lose(loss)
        self._report(scheduler.take_changed())

    def _recover(self, loss: WorkerLostError, restart: Callable[[], None]) -> None:
        """Fail the requests in flight, and restart the workers if a new request has arrived."""
        scheduler = self.live_scheduler()
        self._fail_all(WorkerLostError(loss.cause))
        scheduler.reset()
        if not self._arrived:
            return
        try:
            restart()
            self._loss = None
        except Exception as error:
            self._take_arrivals(scheduler)
            self._fail_all(_explained(error))
            scheduler.reset()

    def _fail_all(self, error: ModelbayError) -> None:
        tickets, self._tickets = dict.fromkeys(self._tickets.values()), {}
        for ticket in tickets:
            cancel(ticket.jobs)
            ticket.deliver(error)

    def _take_arrivals(self, scheduler: Scheduler) -> None:
        # A ticket stays in the list until the scheduler has it, so that the metrics never miss it.
        arrived = list(self._arrived)
        for ticket in arrived:
            ticket.unfinished = len(ticket.jobs)
            self._tickets |= dict.fromkeys(ticket.jobs, ticket)
            if ticket.jobs:
                scheduler.add(ticket.jobs)
            else:
                ticket.deliver(None)
        del self._arrived[: len(arrived)]

    def _report(self, changed: list[Job]) -> None:
        """Deliver the jobs' updates and endings. An error in one job ends its whole request."""
        errors: dict[Ticket, Exception | None] = {}
        for job in changed:
            if (ticket := self._tickets.get(job)) is None:
                continue
            finished = job.finished  # Another thread may cancel it at any moment.
            if update := job.take_update():
                ticket.pending.append(update)
            errors[ticket] = errors.get(ticket) or job.error
            if finished:
                del self._tickets[job]
                ticket.unfinished -= 1
        for ticket, error in errors.items():
            if ticket.pending and (ticket.stream or not ticket.unfinished):
                ticket.deliver(ticket.pending)
                ticket.pending = []
            if error:
                cancel(ticket.jobs)
                for job in ticket.jobs:
                    self._tickets.pop(job, None)
                ticket.deliver(_explained(error))
            elif not ticket.unfinished:
                ticket.deliver(None)


def _leave_all_to_parent() -> None:
    for loop in list(_loops):
        loop._leave_to_parent()


native.after_fork(_leave_all_to_parent)


def _explained(error: Exception) -> ModelbayError:
    """Wrap an unexpected exception in an error that a user can act on."""
    if isinstance(error, ModelbayError):
        return error
    if isinstance(error, MemoryError) or re.search("bad_alloc|out of memory", str(error)):
        explained = ModelbayError(
            f"The model ran out of memory{resources.memory_limit_hint()}. Lower prefill_chunk_size."
        )
    else:
        explained = ModelbayError(f"The engine failed ({describe(error)}). Please report this.")
    explained.__cause__ = error
    return explained
