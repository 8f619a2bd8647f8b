"""The driver's side of a model whose blocks run on workers."""

import functools
import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, Future

import attrs
import numpy as np

from modelbay.cluster.worker_group import RemoteCall, WorkerGroup
from modelbay.pipeline.prepare import Prepared
from modelbay.runtime.step import Capacity, Step, StepResult
from modelbay.runtime.tower import in_background

_POLL_SECONDS = 0.02


class RayRunner:
    """A `Runner` whose `submit` returns at once. Every worker runs steps in the order sent.

    The embedding stays in the driver. A step reads only a few of its rows, and an embedding that is
    tied to the output head would otherwise take a worker's memory twice.
    """

    def __init__(self, prepared: Prepared, workers: WorkerGroup, capacity: Capacity) -> None:
        self.vocab_size = prepared.source.config.vocab_size
        whole = prepared.library.manifest
        front = attrs.evolve(whole, blocks=[], entry_points={}, picture=None)
        library = attrs.evolve(prepared.library, manifest=front)
        self._front = attrs.evolve(prepared, library=library).start(capacity)
        self._ropes, self._closed = whole.ropes, False
        self.use(workers)

    def use(self, workers: WorkerGroup) -> None:
        """Send the steps to these workers from now on."""
        self._workers = workers
        if self._closed:
            workers.close()
        handles, shards = workers.handles, workers.handles[0].part.split.shards
        self._stages = [handles[n : n + shards] for n in range(0, len(handles), shards)]

    def is_long(self, length: int) -> bool:
        return any(rope.is_long(length) for rope in self._ropes)

    def submit(self, step: Step) -> "_Future":
        before: StepResult | RemoteCall = self._front.run(Step(step.chunks))
        bare = attrs.evolve(step, chunks=[attrs.evolve(c, embedded=()) for c in step.chunks])
        calls: list[RemoteCall] = []
        for stage in self._stages:
            before, *others = (self._workers.send(each, "run", bare, before) for each in stage)
            # Rank 0's streams and errors go straight to the next stage, not through the driver.
            calls += others
        assert isinstance(before, RemoteCall)
        return _Future(self._workers, [before, *calls])

    def embed_picture(self, arrays: Mapping[str, np.ndarray], tiles: int = 1) -> Future[np.ndarray]:
        ask, key = functools.partial(self._workers.ask, self._stages[0][0]), secrets.token_hex()

        def fetch(future: Future[np.ndarray]) -> np.ndarray:
            ask("begin_picture", key, dict(arrays), tiles)
            while (features := ask("poll_picture", key, wanted := not future.cancelled())) is None:
                if not wanted:
                    raise CancelledError
                time.sleep(_POLL_SECONDS)
            return np.array(features)

        return in_background(fetch)[0]

    def close(self) -> None:
        self._closed = True
        self._workers.close()


@attrs.frozen
class _Future:
    workers: WorkerGroup
    calls: Sequence[RemoteCall]
    """The first call returns the rows. The others return only their shards' errors."""

    def result(self) -> StepResult:
        results: list[StepResult] = self.workers.results(self.calls)
        errors = {index: error for each in results for index, error in each.errors.items()}
        rows = results[0]  # Ray's arrays are read-only.
        outputs = {name: np.array(each) for name, each in rows.outputs.items()}
        return attrs.evolve(rows, logits=np.array(rows.logits), outputs=outputs, errors=errors)
