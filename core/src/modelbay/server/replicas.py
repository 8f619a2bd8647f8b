"""One served model: its replicas, of which there is usually just one."""

import asyncio
import collections
import functools
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from modelbay.server.failure import HttpError, without_folders
from modelbay.server.fingerprint import Fingerprint
from modelbay.server.link import Link
from modelbay.server.room import Holding, Need
from modelbay.server.routing import Router, prefix_keys
from modelbay.server.settings import ServedModel, ServerSettings
from modelbay.server.supervisor import Supervisor


class Replicas:
    def __init__(
        self,
        model: ServedModel,
        settings: ServerSettings,
        make_room: Callable[["Replicas", Need], Awaitable[bool]],
    ) -> None:
        self.model, self._max_queue = model, settings.max_queue
        self.fingerprint, self.created = Fingerprint(model), int(time.time())
        self._router: Router[Supervisor] = Router()
        self.waiting = 0
        """Requests that have chosen it, and that no worker has yet."""
        self.used, self.keep_alive = time.monotonic(), math.inf
        """When it last had work, and for how many seconds it stays after that."""
        room = functools.partial(make_room, self)
        self.each = [
            Supervisor(model, settings, number, self.fingerprint, self._router.forget, room)
            for number in range(model.replicas)
        ]

    @property
    def ready(self) -> list[Supervisor]:
        return [replica for replica in self.each if replica.status == "ready"]

    @property
    def status(self) -> str:
        return (self.ready or self.each)[0].status

    @property
    def abilities(self) -> dict[str, Any]:
        """Machines may differ in memory; the shortest context is the one to count on."""
        known = [replica.abilities for replica in self.each if replica.abilities]
        return min(known, key=lambda abilities: abilities["max_model_len"], default={})

    @property
    def in_flight(self) -> int:
        return sum(replica.in_flight for replica in self.each)

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.in_flight)

    @property
    def holding(self) -> Holding | None:
        return next((replica.holding for replica in self.each if replica.holding), None)

    @property
    def device(self) -> str | None:
        return self.holding and self.holding.device

    @property
    def memory_bytes(self) -> int:
        """On its device."""
        return sum(
            replica.holding.bytes(int(replica.metrics.get("worker_memory_bytes", 0)))
            for replica in self.each
            if replica.holding
        )

    @property
    def expires_at(self) -> float | None:
        """When it is unloaded, unless more requests come."""
        idle = 0 if self.busy else time.monotonic() - self.used
        return None if self.keep_alive == math.inf else time.time() - idle + self.keep_alive

    @property
    def progress(self) -> dict[str, Any]:
        """The status and, while a worker loads, its stage and the part of that which is done."""
        replica = (self.ready or self.each)[0]
        if replica.stage is None:
            return {"status": replica.status}
        title, done = replica.stage
        return {"status": replica.status, "stage": without_folders(title), "progress": done}

    def reconfigure(self, model: ServedModel, settings: ServerSettings) -> None:
        """Take settings that need no new worker."""
        self.model, self._max_queue = model, settings.max_queue
        for replica in self.each:
            replica.model, replica.settings = model, settings

    def metrics(self) -> dict[str, float]:
        """Summed over the replicas."""
        sums: collections.Counter[str] = collections.Counter()
        for replica in self.each:
            sums.update(replica.metrics | {"worker_restarts_total": replica.restarts})
        return {**sums, "worker_up": len(self.ready), "requests_in_flight": self.in_flight}

    async def start(self) -> None:
        first, *others = self.each
        await first.start()  # It fills the caches, or finds what is wrong with the model.
        await asyncio.gather(*(replica.start() for replica in others))

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.each))

    async def retire(self) -> None:
        """Stop once the requests in flight have ended."""
        while self.busy:
            await asyncio.sleep(0.1)
        await self.stop()

    def check_ready(self) -> None:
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

    def admit(self, call: str, request: Mapping[str, Any], tenant: str) -> Link:
        """The worker that takes a request."""
        self.check_ready()
        self.check_queue(self.in_flight)
        cached = len(self.each) > 1 and call in ("chat", "completions")
        keys = prefix_keys(request, tenant) if cached else []
        loads = {replica: replica.in_flight for replica in self.ready}
        return self._router.choose(loads, keys).take_request()
