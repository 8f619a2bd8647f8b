"""Runs the vision tower alongside the steps.

On a CPU a picture takes seconds. So each gets its own threads and virtual machine, and the
operating system shares the cores between it and the steps. A GPU runs it between two steps.
"""

import contextlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, InvalidStateError

import numpy as np

from modelbay.manifest import Manifest
from modelbay.manifest.inputs import PictureArray, StepInput
from modelbay.runtime import ffi
from modelbay.runtime.inputs import StepArrays
from modelbay.runtime.machine import start_machine
from modelbay.runtime.memory import GpuMemory, HostMemory
from modelbay.runtime.step import Capacity, Chunk, Step
from modelbay.runtime.threads import ThreadPool, attached_threads

Arrays = Mapping[str, np.ndarray]
Work = Callable[[Future[np.ndarray]], np.ndarray]


class Tower:
    def __init__(
        self, manifest: Manifest, library: ffi.Module, memory: HostMemory, weights: ffi.Array
    ) -> None:
        assert manifest.picture is not None
        self._manifest, self._call = manifest, manifest.picture
        self._library, self._memory, self._weights = library, memory, weights
        self._running: list[tuple[Future[np.ndarray], threading.Thread]] = []

    def embed(self, arrays: Arrays, tiles: int) -> Future[np.ndarray]:
        if isinstance(self._memory, GpuMemory):
            _settle(future := Future[np.ndarray](), lambda own: self._run(arrays, tiles, own))
            self._memory.release_pool()
            return future
        threads = attached_threads()

        def work(future: Future[np.ndarray]) -> np.ndarray:
            with contextlib.closing(ThreadPool(threads)) as pool, pool.attached():
                return self._run(arrays, tiles, future)

        self._running = [each for each in self._running if each[1].is_alive()]
        self._running.append(in_background(work))
        return self._running[-1][0]

    def close(self) -> None:
        for future, thread in self._running:
            future.cancel()
            if thread is not threading.current_thread():
                thread.join()

    def _run(self, arrays: Arrays, tiles: int, future: Future[np.ndarray]) -> np.ndarray:
        def before_and_after_each_kernel(*_: object) -> int:
            if future.cancelled():
                raise CancelledError
            return 0

        machine = start_machine(self._library, self._memory.machine_settings)
        machine["set_instrument"](before_and_after_each_kernel)
        parts = {name: np.split(x, tiles) if tiles > 1 else [x] for name, x in arrays.items()}
        features = []
        for tile in range(tiles):
            inputs = self._inputs({name: each[tile] for name, each in parts.items()})
            (rows,) = machine[self._call.function](*inputs, *self._weights)
            features.append(ffi.read(rows))
        return np.concatenate(features)

    def _inputs(self, arrays: Arrays) -> list[ffi.Tensor]:
        wanted = self._call.inputs
        places = next((x for x in wanted if isinstance(x, PictureArray) and x.places), None)
        inputs = []
        for each in wanted:
            if isinstance(each, PictureArray):
                inputs.append(self._memory.copy(arrays[each.name], each.dtype))
            elif isinstance(each, StepInput) and places:
                step = _as_step(arrays[places.name])
                array = StepArrays(step, self._manifest, Capacity([]), 0, False).make(each)
                inputs.append(self._memory.copy(array, str(array.dtype)))
        return inputs


def _as_step(places: np.ndarray) -> Step:
    """The patches as a step, in which each window is one bidirectional sequence."""
    if places.shape[1:] != (3,):
        raise ValueError(f"the places of the patches have the shape {list(places.shape)}")
    windows = np.split(places, np.flatnonzero(np.diff(places[:, 2])) + 1)
    chunks = [
        Chunk(range(len(own)), 0, len(own), [], positions=own, spans=[(0, len(own))])
        for own in windows
    ]
    return Step(chunks)


def in_background(work: Work) -> tuple[Future[np.ndarray], threading.Thread]:
    """Run `work` in a new thread. Unlike an executor's, the future can be cancelled until it is
    done; `work` receives it to check for that."""
    future = Future[np.ndarray]()
    thread = threading.Thread(
        target=_settle, args=[future, work], name="modelbay-tower", daemon=True
    )
    thread.start()
    return future, thread


def _settle(future: Future[np.ndarray], work: Work) -> None:
    with contextlib.suppress(InvalidStateError):  # It was cancelled.
        try:
            future.set_result(work(future))
        except Exception as error:
            future.set_exception(error)
