"""The served models: finds the one that a request names, and replaces them in a reload."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Sequence

from modelbay.json_types import Json
from modelbay.server.demand import OnDemand
from modelbay.server.failure import HttpError
from modelbay.server.memory import Quota
from modelbay.server.offers import ListedModel, models_on_demand, offers_of
from modelbay.server.replicas import Replicas
from modelbay.server.settings import Purpose, ServedModel, ServerSettings

_MOST_LISTED = 20


class Catalog:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._demand = OnDemand(settings, lambda: [*self.pinned, *self._retiring])
        self.pinned = [Replicas(m, settings, self._demand.make_room) for m in settings.models]
        """The models that the settings name. They are always loaded."""
        self.quota = Quota(settings.max_queue_mib << 20)
        self._retiring: dict[Replicas, asyncio.Task[None]] = {}
        """Pinned models that a reload has replaced, and that are finishing their requests."""
        self._former_names: set[str] = set()
        self._cached: Sequence[ServedModel] = []
        self._reading, self._readings = asyncio.Lock(), 0
        self._read_for: ServerSettings | None = None
        """The settings for which the last reading of the cache was finished."""

    @property
    def models(self) -> list[Replicas]:
        """The models that are loaded or loading."""
        return [*self.pinned, *self._demand.models]

    @property
    def in_flight(self) -> int:
        running = (*self.pinned, *self._retiring, *self._demand.running)
        return sum(served.in_flight + served.waiting for served in running)

    async def offers(self) -> list[ListedModel]:
        """Every model and adapter that a request may name. This loads nothing."""
        models = await self._offered()
        loaded = {served.model.source: served for served in self.models}
        return await asyncio.to_thread(
            lambda: [each for m in models for each in offers_of(m, loaded.get(m.source))]
        )

    async def offer(self, name: str) -> ListedModel:
        model = self._named(name, await self._offered())
        served = next((s for s in self.models if s.model.source == model.source), None)
        offers = await asyncio.to_thread(offers_of, model, served)
        return next(offer for offer in offers if offer.name == model.id_for(name))

    @contextlib.asynccontextmanager
    async def use(
        self, name: Json, *, purpose: Purpose = "generation", keep_alive: float | None = None
    ) -> AsyncIterator[tuple[Replicas, str]]:
        """Yield the model for a request whose `model` is `name`, and the id that the reply carries.

        The model is loaded first if need be, and stays loaded while the block or its requests last.
        One that was loaded on demand then stays for `keep_alive` seconds.
        """
        served = await self._choose(name, purpose)
        served.check_queue(served.waiting)
        if served.model.on_demand and keep_alive is not None:
            served.keep_alive = keep_alive
        served.waiting += 1
        try:
            await self._demand.wait_until_loaded(served)
            yield served, served.model.id_for(name)
        finally:
            served.waiting, served.last_used = served.waiting - 1, time.monotonic()

    async def unload(self, name: str) -> None:
        """Unload a model that was loaded on demand, once it has finished its requests."""
        served = (await self.offer(name)).served
        if served in self._demand.models:
            self._demand.unload(served, "a client asked for that")

    async def unload_idle_models(self) -> None:
        await self._demand.unload_idle_models()

    async def start(self) -> None:
        for served in self.pinned:  # In turn, so that each sees the memory that is really left.
            await served.start()

    async def replace(self, settings: ServerSettings) -> list[str]:
        """Apply new settings, or raise and change nothing. Returns the ids of newly loaded models.

        A model whose options and files are as before keeps its workers. The others load beside the
        old ones, which stop once their last request has ended.
        """
        models: list[Replicas] = []
        try:
            for model in settings.models:
                kept = await self._reusable(model)
                models.append(kept or Replicas(model, settings, self._demand.make_room))
                if kept is None:
                    await models[-1].start()
        except BaseException:
            await asyncio.gather(*(new.stop() for new in models if new not in self.pinned))
            raise
        loaded = [new.model.name for new in models if new not in self.pinned]
        for old in self.pinned:
            self._former_names |= old.model.names
            if old not in models:
                self._retiring[old] = asyncio.create_task(self._retire(old))
        for served, model in zip(models, settings.models, strict=True):
            served.reconfigure(model, settings)
        self.settings, self.pinned = settings, models
        self.quota.limit = settings.max_queue_mib << 20
        await self._demand.replace(settings, await self._offered())
        return loaded

    async def stop(self) -> None:
        stops = [served.stop() for served in (*self.pinned, *self._retiring)]
        await asyncio.gather(self._demand.stop(), *stops)

    async def _choose(self, name: Json, purpose: Purpose) -> Replicas:
        if name is not None and not isinstance(name, str):
            raise HttpError(400, "model must be a string.", param="model")
        if served := self._running(name, purpose):
            return served
        offered = await self._offered()
        if served := self._running(name, purpose):  # A reload may have come between.
            return served
        if not name and len(offered) != 1:
            raise HttpError(400, f"Name a model. {self._choices(offered)}", param="model")
        return self._demand.take(self._named(name, offered) if name else offered[0])

    def _running(self, name: str | None, purpose: Purpose) -> Replicas | None:
        meant = [served for served in self.pinned if served.model.purpose == purpose]
        if not name:
            return next(iter(meant or self.pinned), None)
        if found := next((served for served in self.models if served.model.answers_to(name)), None):
            return found
        # Another model's vectors would corrupt a vector store, so embeddings need the right name.
        if len(meant) == 1 and purpose != "embeddings" and self._is_placeholder(name):
            return meant[0]
        return None

    def _is_placeholder(self, name: str) -> bool:
        """Whether an unknown `name` may stand for the only served model.

        Many clients must send some name, or have one built in. But a hub id, a path or a name that
        was served here earlier means one particular model.
        """
        return not (
            self.settings.exact_names
            or "/" in name
            or name.removesuffix(":latest") in self._former_names
        )

    def _named(self, name: str, offered: Sequence[ServedModel]) -> ServedModel:
        if found := next((model for model in offered if model.answers_to(name)), None):
            return found
        message = f"The model {name!r:.200} is not served here. {self._choices(offered)}"
        raise HttpError(404, message, "model_not_found", "model")

    def _choices(self, offered: Iterable[ServedModel]) -> str:
        names = [name for model in offered for name in (model.name, *model.adapters)]
        listed = ", ".join(names[:_MOST_LISTED]) + ", ..." * (len(names) > _MOST_LISTED)
        choose = f"Choose from: {listed}. " if names else ""
        if self.settings.on_demand:
            return f"{choose}On the server's machine, `modelbay pull MODEL` adds one."
        return f"{choose}The server's --served-model-name adds a name."

    async def _offered(self) -> list[ServedModel]:
        """The pinned models and those now in the cache. Concurrent callers share one scan of it."""
        if not self.settings.on_demand:
            return [served.model for served in self.pinned]
        begun = self._readings
        async with self._reading:
            if self._readings == begun or self._read_for is not self.settings:
                self._readings, self._read_for = self._readings + 1, None
                while self._read_for is not (settings := self.settings):
                    self._cached = await asyncio.to_thread(models_on_demand, settings)
                    self._read_for = settings
                self._demand.follow(self._cached)
        return [*(served.model for served in self.pinned), *self._cached]

    async def _reusable(self, model: ServedModel) -> Replicas | None:
        for old in self.pinned:
            if old.model.runs_like(model) and await asyncio.to_thread(old.fingerprint.is_current):
                return old
        return None

    async def _retire(self, old: Replicas) -> None:
        await old.retire()
        del self._retiring[old]
