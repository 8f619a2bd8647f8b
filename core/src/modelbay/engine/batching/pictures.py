"""Runs the vision tower in the background while steps go on, and caches recent embeddings."""

import collections
import concurrent.futures
from collections.abc import Iterable

import attrs
import cachetools
import numpy as np

from modelbay.engine.batching.job import Job
from modelbay.engine.batching.sequence import Picture
from modelbay.errors import describe
from modelbay.registry.guard import fault
from modelbay.runtime.step import Runner

CACHE_BYTES = 256 << 20
_AT_ONCE = 2
"""Two let a small picture overtake a large one. More would leave little of the CPU for decoding."""
_WAIT_SECONDS = 0.02

_Key = tuple[bytes, int]
"""The request's salt and the picture's hash. Without the salt, response times would reveal which
pictures others have sent."""


@attrs.frozen
class _Work:
    """A picture that is being embedded, and the jobs that wait for it."""

    future: concurrent.futures.Future[np.ndarray]
    waiting: dict[Job, Picture]


class PictureEncoder:
    def __init__(self, runner: Runner, plugin: str, caching: bool) -> None:
        self._runner, self._plugin = runner, plugin
        self._cache: cachetools.LRUCache[_Key, np.ndarray] = cachetools.LRUCache(
            CACHE_BYTES if caching else 0, getsizeof=lambda embeddings: embeddings.nbytes
        )
        self._running: dict[_Key, _Work] = {}
        self._counters = collections.Counter(pictures_total=0, cached_pictures_total=0)

    def metrics(self) -> dict[str, int]:
        return dict(self._counters)

    def are_ready(self, job: Job) -> bool:
        """Whether the job's remaining pictures are all embedded. If not, start on the next."""
        for picture in job.sequence.pictures_ahead():
            key = job.sequence.salt, picture.number
            if picture.embeddings is None and key in self._cache:
                picture.embeddings = self._cache[key]
                self._counters["cached_pictures_total"] += 1
            if picture.embeddings is None:
                if key not in self._running and len(self._running) < _AT_ONCE:
                    future = self._runner.embed_picture(picture.given.arrays, picture.given.tiles)
                    self._running[key] = _Work(future, {})
                if key in self._running:
                    self._running[key].waiting[job] = picture
                return False
        return True

    def are_awaited_by(self, jobs: Iterable[Job]) -> bool:
        """Whether the jobs have nothing to do until a picture is embedded."""
        return bool(self._running) and all(job.sequence.pictures_ahead() for job in jobs)

    def wait(self) -> None:
        futures = [work.future for work in self._running.values()]
        concurrent.futures.wait(futures, _WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)

    def collect(self) -> None:
        """Give finished embeddings to their jobs, and cancel the work that no job waits for."""
        for key, work in list(self._running.items()):
            if all(job.finished for job in work.waiting):
                work.future.cancel()
            if not work.future.done():
                continue
            del self._running[key]
            if work.future.cancelled():
                continue
            try:
                embeddings = self._checked(work)
            except Exception as error:
                for job in work.waiting:
                    job.fail(error)
                continue
            for picture in work.waiting.values():
                picture.embeddings = embeddings
            if embeddings.nbytes <= self._cache.maxsize:
                self._cache[key] = embeddings
            self._counters["pictures_total"] += 1

    def _checked(self, work: _Work) -> np.ndarray:
        """The finished embeddings. Inputs that do not fit the model are the plugin's fault."""
        try:
            embeddings = work.future.result()
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            if "bad_alloc" in str(error) or "out of memory" in str(error):
                raise
            cause = f"its arrays do not fit the model's picture_inputs ({describe(error)})"
            raise fault(self._plugin, "preprocess_image", cause) from error
        if len(embeddings) != (count := next(iter(work.waiting.values())).given.tokens):
            cause = f"it counted {count} tokens, but the model made {len(embeddings)}"
            raise fault(self._plugin, "preprocess_image", cause)
        return embeddings
