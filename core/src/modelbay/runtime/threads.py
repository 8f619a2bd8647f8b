"""The threads behind the kernels' parallel loops. Their code is the compiler's `pool.ll`."""

import collections
import contextlib
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from modelbay.runtime import ffi
from modelbay.target import SLICES

# Mirrors %Pool in pool.ll.
_POOL = np.dtype(
    {"names": ["count", "tasks"], "formats": ["i4", ("i8", (1024, 3))], "offsets": [144, 416]}
)
_lock = threading.Lock()
_native: Any = None


def install(code: Path) -> None:
    """Load the pool's code. Only libraries that are loaded after this use it."""
    global _native
    with _lock:
        if _native is None:
            _native = ffi.load_objects([code])
            _native["install"]()


def split_work(threads: int) -> list[tuple[int, int]]:
    """A loop as tasks (number, out of how many): long runs first, for streams through memory,
    then ever shorter ones, so that the threads finish together."""
    if threads == 1:
        return [(0, 1)]
    tasks, done, smallest = [], 0, max(1, SLICES // 16 >> math.ceil(math.log2(threads)))
    while done < SLICES:
        size = max(smallest, 1 << int(math.log2(max(1, (SLICES - done) / (1.5 * threads)))))
        tasks.append((done // size, SLICES // size))
        done += size
    return tasks


class ThreadPool:
    """`threads - 1` workers, which help whichever thread is inside `attached`.

    It does nothing until a CPU's library has been loaded: a GPU's has no use for it.
    """

    def __init__(self, threads: int) -> None:
        self._native = _native or collections.defaultdict(lambda: lambda _: None)
        tasks = split_work(threads)
        self._memory = ffi.tensor(np.zeros(_POOL.itemsize), "uint8")
        state = np.from_dlpack(self._memory).view(_POOL)[0]
        state["count"] = len(tasks)
        state["tasks"][: len(tasks), ::2] = tasks
        self._address = self._memory.data_ptr()
        self._native["initialize"](self._address)
        self._workers = [
            threading.Thread(target=self._work, name="modelbay-worker", daemon=True)
            for _ in range(threads - 1)
        ]
        for worker in self._workers:
            worker.start()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        self._native["attach"](self._address)
        try:
            yield
        finally:
            self._native["attach"](0)

    def close(self) -> None:
        self._native["stop"](self._address)
        for worker in self._workers:
            worker.join()

    def _work(self) -> None:
        self._native["work"](self._address)
