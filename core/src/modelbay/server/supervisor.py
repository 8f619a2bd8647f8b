"""Keeps one replica's worker running: starts it, watches it, and replaces it."""

import asyncio
import json
import logging
import time
from collections.abc import Callable

from modelbay import progress
from modelbay.cluster.local import local_address
from modelbay.errors import ModelbayError
from modelbay.server.failure import HttpError
from modelbay.server.fingerprint import Fingerprint, ReplacedError
from modelbay.server.link import Link
from modelbay.server.logs import log
from modelbay.server.model_memory import MakeRoom, MemoryNeed, MemoryUse
from modelbay.server.settings import ServedModel, ServerSettings
from modelbay.server.wire import HEARTBEAT_SECONDS, Capabilities, Heartbeat, WorkerFrame, as_json
from modelbay.system import child, resources

_LONGEST_PAUSE = 30.0


class Supervisor:
    def __init__(
        self,
        model: ServedModel,
        settings: ServerSettings,
        number: int,
        fingerprint: Fingerprint,
        on_end: Callable[["Supervisor"], None],
        make_room: MakeRoom,
    ) -> None:
        self.model, self.settings, self._make_room = model, settings, make_room
        self._number, self._fingerprint, self._on_end = number, fingerprint, on_end
        self.status = "loading"
        """One of `loading`, `ready`, `restarting`, `replaced` (its files changed) and `stopped`."""
        self.stage: tuple[str, float | None] | None = None
        """While a worker loads: the title of its current stage, and the fraction that is done."""
        self.capabilities: Capabilities = {}
        self.memory_use: MemoryUse | None = None
        self.metrics: dict[str, int] = {}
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
        """Start the worker and wait until it is ready. Raises if this first load fails."""
        self._task = asyncio.create_task(self._keep_running())
        self._task.add_done_callback(lambda _: self._loaded.set())
        await self._loaded.wait()
        if self._task.done():
            self._task.result()

    async def stop(self) -> None:
        self.status = "stopped"
        if self._task is not None:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)

    def take_request(self) -> Link:
        """Count a request, and return the link to send it on. The replica must be ready."""
        assert self._link is not None
        self.requests += 1
        return self._link

    async def _keep_running(self) -> None:
        pause = 0.0
        while True:
            began, status = time.monotonic(), "restarting"
            try:
                cause = await self._run_worker()
            except OSError as error:
                cause = resources.explain(error) or f"Its process cannot be started ({error})."
            except ModelbayError as error:
                cause = str(error)
                status = "replaced" if isinstance(error, ReplacedError) else status
            if not self._loaded.is_set():
                several = len(self.settings.models) > 1 and not self.model.on_demand
                raise ModelbayError(f"{self.model.source}: {cause}" if several else cause)
            if status == "restarting":
                self._log(logging.WARNING, f"Restarting the model. {cause}")
                self.restarts += 1
            elif self.status != "replaced":
                self._log(logging.ERROR, f"The model is not restarted. {cause}")
            self.status, self.stage = status, None
            # Exponential backoff for a worker that keeps failing.
            pause = 0 if time.monotonic() - began > _LONGEST_PAUSE else pause
            await asyncio.sleep(pause)
            pause = min(2 * pause + 0.25, _LONGEST_PAUSE)

    async def _run_worker(self) -> str:
        """Run one worker until it ends, and return the reason."""
        stamps = await asyncio.to_thread(self._fingerprint.before_loading)
        options = {**self.model.options, "may_download": not self.model.on_demand}
        if self.model.uses_local_ray:  # This process starts Ray, so that it outlives any worker.
            options["ray_address"] = await asyncio.to_thread(local_address)
        to_terminal = progress.on_terminal() and self.settings.log_format == "text"
        self._link = link = await Link.spawn(self.model.source, options, to_terminal=to_terminal)
        self._cause, self._stuck_seconds, self.stage = None, 0, ("Starting", None)
        helpers = [asyncio.create_task(job) for job in (self._watch(link), self._copy_output(link))]
        failure = HttpError(503, "The server was stopped before the reply was complete.")
        try:
            async for kind, payload in link.reports():
                if kind == WorkerFrame.READY:
                    await asyncio.to_thread(self._fingerprint.after_loading, stamps)
                if kind == WorkerFrame.MAKE_ROOM:
                    link.answer(
                        kind, as_json(await self._make_room(MemoryNeed(*json.loads(payload))))
                    )
                else:
                    self._read_report(kind, payload)
            if self.status == "ready":
                self.status, self.metrics = "restarting", {}
            self._on_end(self)
            ending = child.describe_exit(await link.close())
            cause = self._cause or f"The model's worker stopped: {ending}."
            failure = HttpError(503, f"{cause} It is being restarted; try again.", "worker_lost")
            return cause
        finally:
            for helper in helpers:
                helper.cancel()
            self.memory_use = None
            link.fail_all(failure)
            await link.close()

    def _read_report(self, kind: int, payload: bytes) -> None:
        if kind == WorkerFrame.HEARTBEAT:
            heartbeat: Heartbeat = json.loads(payload)
            self.metrics, self._stuck_seconds = heartbeat["metrics"], heartbeat["stuck_seconds"]
        elif kind == WorkerFrame.NOTICE:
            self._log(logging.INFO, json.loads(payload))
        elif kind == WorkerFrame.STAGE:
            self.stage = tuple(json.loads(payload))
        elif kind == WorkerFrame.MEMORY_USE:
            self.memory_use = MemoryUse(*json.loads(payload))
        elif kind == WorkerFrame.READY:
            if self._loaded.is_set():
                self._log(logging.INFO, "The model is ready again.")
            self.status, self.stage, self.capabilities = "ready", None, json.loads(payload)
            self._loaded.set()
        else:
            failure = HttpError.unpack(payload)
            self._cause = str(failure)
            self._log(logging.DEBUG, "The worker failed.", trace=failure.trace)

    async def _watch(self, link: Link) -> None:
        """Kill the worker once it has made no progress for `--hang-timeout` seconds."""
        # Ticks are counted, not clock time, so a pause of this process is not blamed on the worker.
        while self._stuck_seconds <= (timeout := self.settings.hang_timeout):
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self.status == "ready":  # Loading may include a download of any length.
                self._stuck_seconds += HEARTBEAT_SECONDS
        self._cause = (
            f"The model's worker made no progress for {timeout:g} seconds (--hang-timeout)."
        )
        link.kill()

    async def _copy_output(self, link: Link) -> None:
        """Log what the worker prints. Once it has seen a request, its output may quote that, so the
        text is logged only under `--debug`."""
        earlier_requests, told = self.requests, False
        async for line in link.printed():
            if self.requests == earlier_requests or self.settings.debug:
                self._log(logging.WARNING, "The worker printed:", line=line)
            elif not told:
                told = True
                self._log(logging.WARNING, "The worker printed something; --debug shows what.")

    def _log(self, level: int, message: str, **fields: object) -> None:
        replica = self._number + 1 if self.model.replicas > 1 else None
        fields = {"model": self.model.name, "replica": replica} | fields
        log.log(level, message, extra={"fields": fields})
