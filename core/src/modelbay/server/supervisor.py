"""Keeps one model's worker running: starts it, watches it, and replaces it."""

import asyncio
import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any

from modelbay import child
from modelbay.errors import ModelbayError
from modelbay.progress import notice
from modelbay.server.failure import HttpError
from modelbay.server.link import Exchange, Link
from modelbay.server.settings import ServedModel, Settings
from modelbay.server.wire import PULSE_SECONDS, Kind

_LONGEST_PAUSE = 30.0


class Supervisor:
    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self.model, self._settings = model, settings
        self.status = "loading"
        self.abilities: dict[str, Any] = {}
        self.metrics: dict[str, float] = {}
        self.restarts = 0
        self._link: Link | None = None
        self._task: asyncio.Task[None] | None = None
        self._loaded = asyncio.Event()
        self._stuck_seconds = 0.0
        self._cause: str | None = None
        """Why the worker ended, if its exit status does not say."""

    @property
    def in_flight(self) -> int:
        return len(self._link.exchanges) if self._link else 0

    async def start(self) -> None:
        """Wait until the model is ready. One that cannot load the first time is an error."""
        self._task = asyncio.create_task(self._keep_running())
        self._task.add_done_callback(lambda _: self._loaded.set())
        await self._loaded.wait()
        if self._task.done():
            self._task.result()

    async def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        self.status = "stopped"

    @contextlib.contextmanager
    def exchange(self, call: str, body: bytes) -> Iterator[Exchange]:
        """A request to the model. Leaving early cancels it."""
        name, link = self.model.name, self._link
        if link is None or self.status != "ready":
            raise HttpError(503, f"{name} is {self.status}. Try again soon.", "model_unavailable")
        if self.in_flight >= self._settings.max_queue:
            raise HttpError(
                429,
                f"{name} already holds {self.in_flight} requests, which is the limit "
                "(--max-queue). Try again soon.",
                "queue_full",
            )
        exchange = link.open(call, body)
        try:
            yield exchange
        finally:
            link.cancel(exchange)

    async def _keep_running(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                cause = await self._run_worker()
            except OSError as error:
                cause = f"Its process cannot be started ({error})."
            if not self._loaded.is_set():
                several = len(self._settings.models) > 1
                raise ModelbayError(f"{self.model.name}: {cause}" if several else cause)
            # A worker that keeps failing is tried ever less often.
            pause = 0 if time.monotonic() - began > _LONGEST_PAUSE else pause
            notice(f"Restarting {self.model.name}. {cause}")
            self.restarts += 1
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, _LONGEST_PAUSE)

    async def _run_worker(self) -> str:
        """One worker's life; returns why it ended."""
        self._link = link = await Link.spawn(self.model, self._settings.debug)
        self._cause, self._stuck_seconds = None, 0
        watchdog = asyncio.create_task(self._watch(link))
        failure = HttpError(503, "The server was stopped before the reply was complete.")
        try:
            async for kind, payload in link.reports():
                self._read_report(kind, payload)
            self.status, self.metrics = "restarting", {}
            link.kill()
            ending = child.describe_exit(await link.exit_status())
            cause = self._cause or f"The model's worker stopped: {ending}."
            failure = HttpError(503, f"{cause} It is being restarted; try again.", "worker_lost")
            return cause
        finally:
            watchdog.cancel()
            link.fail_all(failure)
            link.kill()
            await link.exit_status()

    def _read_report(self, kind: int, payload: bytes) -> None:
        if kind == Kind.PULSE:
            pulse = json.loads(payload)
            self.metrics, self._stuck_seconds = pulse["metrics"], pulse["stuck_seconds"]
        elif kind == Kind.READY:
            if self._loaded.is_set():
                notice(f"{self.model.name} is ready again.")
            self.status, self.abilities = "ready", json.loads(payload)
            self._loaded.set()
        else:
            self._cause = str(HttpError.unpack(payload))

    async def _watch(self, link: Link) -> None:
        # Ticks are counted, not clock time, so a pause of this process is not blamed on the worker.
        timeout = self._settings.hang_timeout
        while self._stuck_seconds <= timeout:
            await asyncio.sleep(PULSE_SECONDS)
            if self.status == "ready":  # Loading may include a download of any length.
                self._stuck_seconds += PULSE_SECONDS
        self._cause = (
            f"The model's worker made no progress for {timeout:g} seconds (--hang-timeout)."
        )
        link.kill()
