"""The models that are served now: which one a request means, and replacing them in a reload."""

import asyncio
from typing import Any

from modelbay.server.failure import HttpError
from modelbay.server.memory import Quota
from modelbay.server.replicas import Replicas
from modelbay.server.settings import ServedModel, Settings


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.models = [Replicas(model, settings) for model in settings.models]
        self.quota = Quota(settings.max_queue_mib << 20)
        self._retiring: dict[Replicas, asyncio.Task[None]] = {}
        self._former_names: set[str] = set()

    @property
    def in_flight(self) -> int:
        return sum(served.in_flight for served in (*self.models, *self._retiring))

    def named(self, name: str) -> Replicas:
        if served := self._find(name):
            return served
        names = ", ".join(served.model.name for served in self.models)
        message = (
            f"The model {name!r:.200} is not served here. Choose from: {names}. The server's "
            "--served-model-name adds a name."
        )
        raise HttpError(404, message, "model_not_found", "model")

    def choose(self, name: Any, *, for_embeddings: bool) -> Replicas:
        """The model for a request whose `model` is `name`."""
        if name is not None and not isinstance(name, str):
            raise HttpError(400, "model must be a string.", param="model")
        meant = [served for served in self.models if served.model.for_embeddings == for_embeddings]
        if not name:
            return (meant or self.models)[0]
        if for_embeddings or len(meant) > 1 or not self._is_placeholder(name):
            return self.named(name)
        return self._find(name) or meant[0]

    async def start(self) -> None:
        for served in self.models:  # In turn, so that each sees the memory that is really left.
            await served.start()

    async def replace(self, settings: Settings) -> list[str]:
        """Serve other settings, or raise and change nothing. Returns the ids that were loaded.

        A model whose options and files are as before keeps its workers. The others load beside
        the old ones, which stop once their last request has ended.
        """
        models: list[Replicas] = []
        try:
            for model in settings.models:
                kept = await self._reusable(model)
                models.append(kept or Replicas(model, settings))
                if kept is None:
                    await models[-1].start()
        except BaseException:
            await asyncio.gather(*(new.stop() for new in models if new not in self.models))
            raise
        loaded = [new.model.name for new in models if new not in self.models]
        for old in self.models:
            self._former_names |= {old.model.name, *old.model.aliases}
            if old not in models:
                self._retiring[old] = asyncio.create_task(self._retire(old))
        for served, model in zip(models, settings.models, strict=True):
            served.reconfigure(model, settings)
        self.settings, self.models = settings, models
        self.quota.limit = settings.max_queue_mib << 20
        return loaded

    async def stop(self) -> None:
        await asyncio.gather(*(served.stop() for served in (*self.models, *self._retiring)))

    def _find(self, name: str) -> Replicas | None:
        found = (s for s in self.models if name == s.model.name or name in s.model.aliases)
        return next(found, None)

    def _is_placeholder(self, name: str) -> bool:
        """Many clients must send some name, or have one built in. A hub id, a path or a name that
        was served here earlier means one particular model."""
        return not (self.settings.exact_names or "/" in name or name in self._former_names)

    async def _reusable(self, model: ServedModel) -> Replicas | None:
        for old in self.models:
            if old.model.runs_like(model) and await asyncio.to_thread(old.fingerprint.is_current):
                return old
        return None

    async def _retire(self, old: Replicas) -> None:
        await old.retire()
        del self._retiring[old]
