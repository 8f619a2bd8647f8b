"""The models that are loaded for a request, and unloaded when they idle or others need room."""

import asyncio
import time
from collections.abc import Callable, Sequence

import attrs

from modelbay.checkpoint.cached import mark_pull_used
from modelbay.errors import ModelbayError
from modelbay.progress import in_bytes
from modelbay.server.failure import HttpError
from modelbay.server.logs import log
from modelbay.server.names import hide_paths
from modelbay.server.replicas import Replicas
from modelbay.server.room import Need, free_on_cpu
from modelbay.server.settings import ServedModel, ServerSettings
from modelbay.server.wire import PULSE_SECONDS

_IDLE_WHEN_SHORT = 5.0
"""While memory is short, the seconds for which an idle model stays."""


class OnDemand:
    """Models load one at a time, in the order in which they were asked for. One that must make
    room takes no new requests: those wait for its next turn, so that no model starves another."""

    def __init__(self, settings: ServerSettings, others: Callable[[], Sequence[Replicas]]) -> None:
        """`others` gives the models that are always loaded."""
        self.settings, self._others = settings, others
        self.models: list[Replicas] = []
        """Loaded, loading or waiting for their turn."""
        self._loading: dict[Replicas, asyncio.Task[HttpError | None]] = {}
        self._leaving: dict[Replicas, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    @property
    def running(self) -> list[Replicas]:
        return [*self.models, *self._leaving]

    def take(self, model: ServedModel) -> Replicas:
        """Begin to load it, unless that has been done."""
        served = next((s for s in self.models if s.model.source == model.source), None)
        if served is None:
            served = Replicas(model, self.settings, self.make_room)
            served.keep_alive = self.settings.keep_alive
            self.models.append(served)
            self._loading[served] = asyncio.create_task(self._load(served))
        return served

    async def wait_until_loaded(self, served: Replicas) -> None:
        if (task := self._loading.get(served)) is None:
            return
        await asyncio.wait([task])  # A client that leaves does not cancel the load.
        if task.cancelled():
            raise HttpError(503, "The server was stopped before the model was loaded.")
        if failure := task.result():
            raise failure.reworded(str(failure))

    def unload(self, served: Replicas, why: str) -> asyncio.Task[None]:
        """It takes no more requests, and stops after those that it has."""
        if served in self.models:
            self.models.remove(served)
            self._leaving[served] = asyncio.create_task(self._retire(served, why))
        return self._leaving[served]

    def follow(self, cached: Sequence[ServedModel]) -> None:
        """Take the ids that the cache's models have now. A new namesake changes them."""
        by_source = {model.source: model for model in cached}
        for served in list(self.models):
            if now := by_source.get(served.model.source):
                renamed = attrs.evolve(served.model, name=now.name, aliases=now.aliases)
                served.reconfigure(renamed, self.settings)
            else:
                self.unload(served, "it is no longer offered on demand")

    async def replace(self, settings: ServerSettings, offered: Sequence[ServedModel]) -> None:
        """After a reload. A model with other files or options loads again at its next request."""
        former, self.settings = self.settings, settings
        for served in list(self.models):
            same = next(filter(served.model.runs_like, offered), None)
            fresh = served in self._loading or await asyncio.to_thread(
                served.fingerprint.is_current
            )
            if same and fresh:
                served.reconfigure(same, settings)
                if served.keep_alive == former.keep_alive:
                    served.keep_alive = settings.keep_alive
            elif served in self.models:
                self.unload(served, "its files or options have changed")

    async def unload_idle_models(self) -> None:
        """Until it is cancelled."""
        while True:
            await asyncio.sleep(PULSE_SECONDS)
            now = time.monotonic()
            for served in self._by_last_use():
                if served.busy:
                    served.used = now
                elif served.status == "replaced":
                    self.unload(served, "its files were replaced")
                elif now - served.used >= served.keep_alive:
                    self.unload(served, f"it was idle for {served.keep_alive:g} seconds")
                elif now - served.used >= _IDLE_WHEN_SHORT and self._crowds_the_cpu(served):
                    self.unload(served, "memory is short")
            for served in self._by_last_use()[: -self.settings.max_loaded_models]:
                self.unload(served, "--max-loaded-models was lowered")

    async def make_room(self, loading: Replicas, need: Need) -> bool:
        """Unload one model, if the `loading` one needs its memory."""
        free = self._free_on_cpu() if need.free_on_gpu is None else need.free_on_gpu
        if free >= need.comfortable_bytes:
            return False
        rivals = [s for s in self._in_order_of_leaving() if s.device == need.device]
        most = free + sum(served.memory_bytes for served in rivals)
        if need.weight_bytes > most:
            if not loading.model.on_demand:
                return False  # The worker's own check decides.
            raise ModelbayError(
                f"It needs {in_bytes(need.weight_bytes)} of memory, but only "
                f"{in_bytes(max(most, 0))} can be freed on {need.device}. Pull it with a smaller "
                "quantization, or close other programs."
            )
        if free >= need.weight_bytes:
            rivals = [served for served in rivals if not served.busy]
        if rivals:
            await asyncio.wait([self.unload(rivals[0], f"{loading.model.name} needs its memory")])
        return bool(rivals)

    async def stop(self) -> None:
        running, loads = self.running, list(self._loading.values())
        for task in loads:
            task.cancel()
        await asyncio.gather(*loads, *(served.stop() for served in running), return_exceptions=True)

    async def _load(self, served: Replicas) -> HttpError | None:
        fields = {"fields": {"model": served.model.name}}
        try:
            async with self._turn:
                if not served.waiting:  # Its clients have left.
                    self._forget(served)
                    return None
                while len(others := self._in_order_of_leaving()) >= self.settings.max_loaded_models:
                    why = f"{served.model.name} needs its place (--max-loaded-models)"
                    await asyncio.wait([self.unload(others[0], why)])
                log.info("Loading the model.", extra=fields)
                await asyncio.to_thread(mark_pull_used, served.model.source)
                await served.start()
        except Exception as error:
            cause, expected = str(HttpError.of(error)), isinstance(error, ModelbayError)
            log.error("The model cannot be loaded. %s", cause, extra=fields, exc_info=not expected)
            await served.stop()
            self._forget(served)
            message = f"{served.model.name} cannot be loaded. {cause}"
            return HttpError(500, hide_paths(message, served.model), "model_load_failed")
        finally:
            del self._loading[served]
        served.used = time.monotonic()
        log.info("The model is ready.", extra=fields)
        return None

    async def _retire(self, served: Replicas, why: str) -> None:
        if task := self._loading.get(served):
            await asyncio.wait([task])
        await served.retire()
        del self._leaving[served]
        log.info("Unloaded the model: %s.", why, extra={"fields": {"model": served.model.name}})

    def _forget(self, served: Replicas) -> None:
        if served in self.models:
            self.models.remove(served)

    def _by_last_use(self) -> list[Replicas]:
        loaded = [served for served in self.models if served not in self._loading]
        return sorted(loaded, key=lambda served: (served.busy, served.used))

    def _in_order_of_leaving(self) -> list[Replicas]:
        """The loaded models: idle before busy, and of each kind first those that leave anyway."""
        leaving = [served for served in self._leaving if served not in self._loading]
        return sorted([*leaving, *self._by_last_use()], key=lambda served: served.busy)

    def _free_on_cpu(self) -> int:
        return free_on_cpu(served.holding for served in (*self._others(), *self.running))

    def _crowds_the_cpu(self, served: Replicas) -> bool:
        return served.device == "cpu" and not self._leaving and self._free_on_cpu() < 0
