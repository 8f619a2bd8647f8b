"""Keeps one replica's worker running: starts it, watches it, and replaces it."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import Any

from modelbay import child
from modelbay.cluster.local import local_address
from modelbay.errors import ModelbayError
from modelbay.progress import notice
from modelbay.server.failure import HttpError
from modelbay.server.link import Link
from modelbay.server.settings import ServedModel, Settings
from modelbay.server.wire import PULSE_SECONDS, Kind

_LONGEST_PAUSE = 30.0


class Supervisor:
    def __init__(
        self,
        model: ServedModel,
        settings: Settings,
        number: int,
        on_end: Callable[["Supervisor"], None],
    ) -> None:
        self.model, self._settings, self._on_end = model, settings, on_end
        self._title = model.name + (f" (replica {number + 1})" if model.replicas > 1 else "")
        self.status = "loading"
        self.abilities: dict[str, Any] = {}
        self.metrics: dict[str, float] = {}
        self.restarts = self.requests = 0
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

    def take_request(self) -> Link:
        """Where to send it. Only for one that is ready."""
        assert self._link is not None
        self.requests += 1
        return self._link

    async def _keep_running(self) -> None:
        pause = 0.0
        while True:
            began = time.monotonic()
            try:
                cause = await self._run_worker()
            except OSError as error:
                cause = f"Its process cannot be started ({error})."
            except ModelbayError as error:
                cause = str(error)
            if not self._loaded.is_set():
                several = len(self._settings.models) > 1
                raise ModelbayError(f"{self.model.name}: {cause}" if several else cause)
            # A worker that keeps failing is tried ever less often.
            pause = 0 if time.monotonic() - began > _LONGEST_PAUSE else pause
            notice(f"Restarting {self._title}. {cause}")
            self.restarts += 1
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, _LONGEST_PAUSE)

    async def _run_worker(self) -> str:
        """One worker's life; returns why it ended."""
        options = dict(self.model.options)
        if self.model.uses_local_ray:  # It is this process's, so that it outlasts any worker.
            options["ray_address"] = await asyncio.to_thread(local_address)
        self._link = link = await Link.spawn(self.model.name, options, self._settings.debug)
        self._cause, self._stuck_seconds = None, 0
        watchdog = asyncio.create_task(self._watch(link))
        failure = HttpError(503, "The server was stopped before the reply was complete.")
        try:
            async for kind, payload in link.reports():
                self._read_report(kind, payload)
            self.status, self.metrics = "restarting", {}
            self._on_end(self)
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
                notice(f"{self._title} is ready again.")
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
