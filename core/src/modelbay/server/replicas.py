"""One served model: its replicas, of which there is usually just one."""

import asyncio
import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from modelbay.server.failure import HttpError
from modelbay.server.link import Exchange
from modelbay.server.routing import Router, prefix_keys
from modelbay.server.settings import ServedModel, Settings
from modelbay.server.supervisor import Supervisor


class Replicas:
    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self.model, self._max_queue = model, settings.max_queue
        self._router: Router[Supervisor] = Router()
        self.each = [
            Supervisor(model, settings, number, self._router.forget)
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

    @contextlib.contextmanager
    def exchange(self, call: str, body: bytes, request: Mapping[str, Any]) -> Iterator[Exchange]:
        """A request to the model. Leaving early cancels it."""
        name, loads = self.model.name, {replica: replica.in_flight for replica in self.ready}
        if not loads:
            raise HttpError(503, f"{name} is {self.status}. Try again soon.", "model_unavailable")
        if self.in_flight >= self._max_queue:
            raise HttpError(
                429,
                f"{name} already holds {self.in_flight} requests, which is the limit "
                "(--max-queue). Try again soon.",
                "queue_full",
            )
        cached = len(self.each) > 1 and call in ("chat", "completions")
        link = self._router.choose(loads, prefix_keys(request) if cached else []).take_request()
        exchange = link.open(call, body)
        del request, body  # They may be large, and the wait long.
        try:
            yield exchange
        finally:
            link.cancel(exchange)
