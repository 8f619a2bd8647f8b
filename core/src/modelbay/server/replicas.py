"""One served model: its replicas, of which there is usually just one."""

import asyncio
import collections
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NotRequired, TypedDict

from modelbay.json_types import Json
from modelbay.server.failure import HttpError, without_folders
from modelbay.server.fingerprint import Fingerprint
from modelbay.server.link import Link
from modelbay.server.model_memory import MemoryNeed, MemoryUse
from modelbay.server.routing import Router, prefix_keys
from modelbay.server.settings import ServedModel, ServerSettings
from modelbay.server.supervisor import Supervisor
from modelbay.server.wire import Capabilities


class LoadProgress(TypedDict):
    status: str
    stage: NotRequired[str]
    progress: NotRequired[float | None]


class Replicas:
    """One served model, with a supervisor for each replica and the router that chooses one."""

    def __init__(
        self,
        model: ServedModel,
        settings: ServerSettings,
        make_room: Callable[["Replicas", MemoryNeed], Awaitable[bool]],
    ) -> None:
        self.model, self._max_queue = model, settings.max_queue
        self.fingerprint, self.created = Fingerprint(model), int(time.time())
        self._router: Router[Supervisor] = Router()
        self.waiting = 0
        """The number of requests that have chosen this model, but have not reached a worker yet."""
        self.last_used, self.keep_alive = time.monotonic(), math.inf
        """When the model last had work, and for how many seconds it stays loaded after that."""
        room = functools.partial(make_room, self)
        self.supervisors = [
            Supervisor(model, settings, number, self.fingerprint, self._router.forget, room)
            for number in range(model.replicas)
        ]

    @property
    def ready(self) -> list[Supervisor]:
        return [replica for replica in self.supervisors if replica.status == "ready"]

    @property
    def status(self) -> str:
        return (self.ready or self.supervisors)[0].status

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities of the replica with the shortest context: machines may differ."""
        known = [replica.capabilities for replica in self.supervisors if replica.capabilities]
        return min(known, key=lambda each: each["max_model_len"]) if known else {}

    @property
    def in_flight(self) -> int:
        return sum(replica.in_flight for replica in self.supervisors)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.in_flight)

    @property
    def memory_use(self) -> MemoryUse | None:
        return next(
            (replica.memory_use for replica in self.supervisors if replica.memory_use), None
        )

    @property
    def device(self) -> str | None:
        return self.memory_use and self.memory_use.device

    @property
    def memory_bytes(self) -> int:
        """The memory that all replicas use on their devices."""
        return sum(
            replica.memory_use.bytes(int(replica.metrics.get("worker_memory_bytes", 0)))
            for replica in self.supervisors
            if replica.memory_use
        )

    @property
    def expires_at(self) -> float | None:
        """The Unix time of unloading, unless more requests come; `None` for never."""
        idle = 0 if self.busy else time.monotonic() - self.last_used
        return None if self.keep_alive == math.inf else time.time() - idle + self.keep_alive

    @property
    def progress(self) -> LoadProgress:
        """The status and, while a worker loads, its stage and the fraction that is done."""
        replica = (self.ready or self.supervisors)[0]
        if replica.stage is None:
            return {"status": replica.status}
        title, done = replica.stage
        return {"status": replica.status, "stage": without_folders(title), "progress": done}

    def reconfigure(self, model: ServedModel, settings: ServerSettings) -> None:
        """Apply settings that need no new worker."""
        self.model, self._max_queue = model, settings.max_queue
        for replica in self.supervisors:
            replica.model, replica.settings = model, settings

    def metrics(self) -> dict[str, float]:
        """The engine's metrics summed over the replicas, and the state of the workers."""
        sums: collections.Counter[str] = collections.Counter()
        for replica in self.supervisors:
            sums.update(replica.metrics | {"worker_restarts_total": replica.restarts})
        return {**sums, "worker_up": len(self.ready), "requests_in_flight": self.in_flight}

    async def start(self) -> None:
        first, *others = self.supervisors
        await first.start()  # It fills the caches, or finds what is wrong with the model.
        await asyncio.gather(*(replica.start() for replica in others))

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.supervisors))

    async def retire(self) -> None:
        """Stop once the requests in flight have ended."""
        while self.busy:
            await asyncio.sleep(0.1)
        await self.stop()

    def check_ready(self) -> None:
        """Raise 503 unless some replica is ready."""
        if self.ready:
            return
        if self.status == "replaced":
            state = "not served: its files were replaced. The server's operator must reload it"
        else:
            now = self.progress
            done = f", {now['progress']:.0%}" if now.get("progress") else ""
            stage = f" ({now['stage']}{done})" if "stage" in now else ""
            state = f"{self.status}{stage}. Try again soon"
        raise HttpError(503, f"{self.model.name} is {state}.", "model_unavailable")

    def check_queue(self, held: int) -> None:
        if held >= self._max_queue:
            raise HttpError(
                429,
                f"{self.model.name} already holds {held} requests, which is the limit "
                "(--max-queue). Try again soon.",
                "queue_full",
            )

    def admit(self, call: str, request: Mapping[str, Json], tenant: str) -> Link:
        """Choose a request's worker. Raises 503 if none is ready, or 429 if the queue is full."""
        self.check_ready()
        self.check_queue(self.in_flight)
        cached = len(self.supervisors) > 1 and call in ("chat", "completions")
        keys = prefix_keys(request, tenant) if cached else []
        loads = {replica: replica.in_flight for replica in self.ready}
        return self._router.choose(loads, keys).take_request()
