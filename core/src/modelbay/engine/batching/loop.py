"""The one thread that runs the model. Any other thread may hand it jobs or cancel them."""

import re
import threading
import weakref
from collections.abc import Callable, Sequence

import attrs

from modelbay.engine.batching.job import Job, Update
from modelbay.engine.batching.scheduler import Scheduler
from modelbay.errors import ModelbayError, WorkerLostError, describe
from modelbay.runtime.threads import ThreadPool
from modelbay.system import posix, resources

_CLOSED = "The engine is closed. Create a new one."
_FORKED = (
    "This engine was created in another process, and its threads do not survive a fork. Create "
    "the engine after the fork, or let the processes share one `modelbay serve`."
)
_loops: "weakref.WeakSet[Loop]" = weakref.WeakSet()

Event = list[Update] | ModelbayError | None
"""Progress; or the end of a request, by an error or by finishing."""


@attrs.define(eq=False)
class Ticket:
    """A request's jobs, and where their events go. `deliver` runs on the engine's thread."""

    jobs: Sequence[Job]
    deliver: Callable[[Event], object]
    stream: bool
    """If not, all updates come together at the end, and the caller sleeps until then."""
    pending: list[Update] = attrs.field(factory=list)
    unfinished: int = 0


def cancel(jobs: Sequence[Job]) -> None:
    """The jobs give up their places before the next step."""
    for job in jobs:
        if not job.finished:
            job.fail(ModelbayError("The request was aborted."))


class Loop:
    def __init__(self, scheduler: Scheduler, threads: int) -> None:
        self.scheduler: Scheduler | None = scheduler
        self._wake = threading.Condition()
        self._arrived: list[Ticket] = []
        self._tickets: dict[Job, Ticket] = {}  # Of the jobs that have not been reported as ended.
        self._closed = self._forked = False
        self._loss: WorkerLostError | None = None
        self._pool = ThreadPool(threads)
        self._thread = threading.Thread(target=self._serve, name="modelbay-engine", daemon=True)
        self._thread.start()
        _loops.add(self)

    def check_process(self) -> None:
        """Refuse in a forked copy of the process, where any of the engine's locks may be held."""
        if self._forked:
            raise ModelbayError(_FORKED)

    def submit(self, ticket: Ticket) -> None:
        self.check_process()
        with self._wake:
            if self._closed:
                raise self._refusal()
            self._arrived.append(ticket)
            self._wake.notify()

    def live_scheduler(self) -> Scheduler:
        if (scheduler := self.scheduler) is None:
            raise self._refusal()
        return scheduler

    def metrics(self) -> dict[str, int]:
        self.check_process()
        metrics = self.live_scheduler().metrics()
        metrics["sequences_waiting"] += sum(len(ticket.jobs) for ticket in self._arrived)
        return metrics

    def lose(self, loss: WorkerLostError) -> None:
        """Stop, and give this as the reason to every request, present or to come."""
        with self._wake:
            self._closed, self._loss = True, loss
            self._wake.notify()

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
        """After a fork: streams that were open would wait for ever in this copy."""
        self._forked = True
        for ticket in dict.fromkeys([*self._tickets.values(), *self._arrived]):
            ticket.deliver(ModelbayError(_FORKED))
        self._tickets, self._arrived = {}, []

    def _refusal(self) -> ModelbayError:
        return WorkerLostError(self._loss.cause) if self._loss else ModelbayError(_CLOSED)

    def _serve(self) -> None:
        reason = ModelbayError("The engine was closed before the reply was complete.")
        try:
            with self._pool.attached():
                while self._take_arrivals():
                    self.live_scheduler().step()
                    self._report(self.live_scheduler().take_changed())
        except WorkerLostError as loss:
            self.lose(loss)
        except Exception as error:
            reason = _explained(error)
        finally:
            with self._wake:
                self._closed = True
            for ticket in dict.fromkeys([*self._tickets.values(), *self._arrived]):
                ticket.deliver(self._refusal() if self._loss else reason)
            self._tickets, self._arrived = {}, []
            self.live_scheduler().stepper.runner.close()
            self._pool.close()
            self.scheduler = None  # Gives the weights and the KV cache back.

    def _take_arrivals(self) -> bool:
        """Wait until there is work; false once the engine is closed."""
        scheduler = self.live_scheduler()
        with self._wake:
            self._wake.wait_for(lambda: self._closed or self._arrived or scheduler.busy)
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
        return not self._closed

    def _report(self, changed: list[Job]) -> None:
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


posix.after_fork(_leave_all_to_parent)


def _explained(error: Exception) -> ModelbayError:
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
