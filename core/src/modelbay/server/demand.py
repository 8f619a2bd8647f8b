"""Loads models when a request needs them, and unloads them when idle or to make room for others."""

import asyncio
import time
from collections.abc import Callable, Sequence

import attrs

from modelbay.checkpoint.cached import mark_pull_used
from modelbay.errors import ModelbayError
from modelbay.progress import in_bytes
from modelbay.server.failure import HttpError
from modelbay.server.logs import log
from modelbay.server.model_memory import MemoryNeed, free_on_cpu
from modelbay.server.names import hide_paths
from modelbay.server.replicas import Replicas
from modelbay.server.settings import ServedModel, ServerSettings
from modelbay.server.wire import HEARTBEAT_SECONDS

_IDLE_WHEN_SHORT = 5.0
"""While memory is short, an idle model is unloaded after this many seconds."""


class OnDemand:
    """The models that are loaded on demand.

    They load one at a time, in the order in which they were asked for. A model that is being
    unloaded takes no new requests. Those wait for it to load again, so no model starves another.
    """

    def __init__(self, settings: ServerSettings, others: Callable[[], Sequence[Replicas]]) -> None:
        """`others` returns the models that are not loaded on demand, whose memory counts too."""
        self.settings, self._others = settings, others
        self.models: list[Replicas] = []
        """The models that are loaded, loading, or waiting for their turn to load."""
        self._loading: dict[Replicas, asyncio.Task[HttpError | None]] = {}
        self._unloading: dict[Replicas, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    @property
    def running(self) -> list[Replicas]:
        """Every model that may have a worker, including those that are being unloaded."""
        return [*self.models, *self._unloading]

    def take(self, model: ServedModel) -> Replicas:
        """The model's replicas. Loading starts in the background if they do not exist yet."""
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
        """Give the model no more requests. The task ends once it has drained and stopped."""
        if served in self.models:
            self.models.remove(served)
            self._unloading[served] = asyncio.create_task(self._retire(served, why))
        return self._unloading[served]

    def follow(self, cached: Sequence[ServedModel]) -> None:
        """Update the models to the cache's current list: unload those that have gone, and rename
        the rest, since a new model of the same name changes an id."""
        by_source = {model.source: model for model in cached}
        for served in list(self.models):
            if now := by_source.get(served.model.source):
                renamed = attrs.evolve(served.model, name=now.name, aliases=now.aliases)
                served.reconfigure(renamed, self.settings)
            else:
                self.unload(served, "it is no longer offered on demand")

    async def replace(self, settings: ServerSettings, offered: Sequence[ServedModel]) -> None:
        """Apply a reload. A model with other files or options loads again when next asked for."""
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
        """Keep unloading the models that are idle or over the limit, until cancelled."""
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            now = time.monotonic()
            for served in self._by_last_use():
                if served.busy:
                    served.last_used = now
                elif served.status == "replaced":
                    self.unload(served, "its files were replaced")
                elif now - served.last_used >= served.keep_alive:
                    self.unload(served, f"it was idle for {served.keep_alive:g} seconds")
                elif now - served.last_used >= _IDLE_WHEN_SHORT and self._crowds_the_cpu(served):
                    self.unload(served, "memory is short")
            for served in self._by_last_use()[: -self.settings.max_loaded_models]:
                self.unload(served, "--max-loaded-models was lowered")

    async def make_room(self, loading: Replicas, need: MemoryNeed) -> bool:
        """Unload one model if the `loading` one needs its memory, and return whether one was."""
        free = self._free_on_cpu() if need.free_on_gpu is None else need.free_on_gpu
        if free >= need.comfortable_bytes:
            return False
        rivals = [s for s in self._eviction_order() if s.device == need.device]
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
                while len(others := self._eviction_order()) >= self.settings.max_loaded_models:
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
        served.last_used = time.monotonic()
        log.info("The model is ready.", extra=fields)
        return None

    async def _retire(self, served: Replicas, why: str) -> None:
        if task := self._loading.get(served):
            await asyncio.wait([task])
        await served.retire()
        del self._unloading[served]
        log.info("Unloaded the model: %s.", why, extra={"fields": {"model": served.model.name}})

    def _forget(self, served: Replicas) -> None:
        if served in self.models:
            self.models.remove(served)

    def _by_last_use(self) -> list[Replicas]:
        loaded = [served for served in self.models if served not in self._loading]
        return sorted(loaded, key=lambda served: (served.busy, served.last_used))

    def _eviction_order(self) -> list[Replicas]:
        """The loaded models in eviction order: idle before busy, and within each group first those
        that are being unloaded anyway, then the least recently used."""
        unloading = [served for served in self._unloading if served not in self._loading]
        return sorted([*unloading, *self._by_last_use()], key=lambda served: served.busy)

    def _free_on_cpu(self) -> int:
        return free_on_cpu(served.memory_use for served in (*self._others(), *self.running))

    def _crowds_the_cpu(self, served: Replicas) -> bool:
        return served.device == "cpu" and not self._unloading and self._free_on_cpu() < 0
