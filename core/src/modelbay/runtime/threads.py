"""The thread pool that runs the kernels' parallel loops. Its code is the compiler's `pool.ll`."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelbay.runtime import ffi
from modelbay.target import SLICES

_MOST_TASKS = 32
# Mirrors %Pool in pool.ll.
_POOL = np.dtype(
    {
        "names": ["count", "ranges", "sizes", "tasks"],
        "formats": ["i4", "i4", ("i4", (SLICES, 32)), ("i8", (SLICES, _MOST_TASKS, 3))],
        "offsets": [144, 148, 512, 512 + SLICES * 128],
    }
)
_lock = threading.Lock()
_native: ffi.Module | None = None
_attached = threading.local()


def install(code: Path) -> None:
    """Load the pool's code. Only libraries that are loaded after this use it."""
    global _native
    with _lock:
        if _native is None:
            _native = ffi.load_objects([code])
            _native["install"]()


def attached_threads() -> int:
    """The size of the pool that this thread was last attached to."""
    return getattr(_attached, "threads", 1)


def split_work(threads: int) -> list[list[tuple[int, int]]]:
    """Split a loop among threads: for each, a list of tasks (index, out of how many).

    Long tasks come first, so that memory is read in long streams. Then they get ever shorter, so
    that the threads finish together.
    """
    if threads == 1:
        return [[(0, 1)]]
    ranges, count = [], min(threads, SLICES)
    for done, end in itertools.pairwise(SLICES * n // count for n in range(count + 1)):
        tasks, least = [], max((end - done) // 64, 1)
        while done < end:
            wanted = min(max(least, (end - done) // 2), end - done, done & -done or SLICES)
            size = 1 << wanted.bit_length() - 1  # TVM's tasks are equal parts of a loop.
            tasks.append((done // size, SLICES // size))
            done += size
        ranges.append(tasks)
    return ranges


class ThreadPool:
    """`threads - 1` workers, which help whichever thread is inside `attached`.

    It does nothing unless a CPU library has been loaded. A GPU library has no use for it.
    """

    def __init__(self, threads: int) -> None:
        self._native = _native or collections.defaultdict(lambda: lambda *_: None)
        ranges = split_work(threads)
        self._memory = ffi.tensor(np.zeros(_POOL.itemsize), "uint8")
        state = np.from_dlpack(self._memory).view(_POOL)[0]
        state["count"], state["ranges"] = sum(map(len, ranges)), len(ranges)
        for number, tasks in enumerate(ranges):
            state["sizes"][number, 1] = len(tasks)
            state["tasks"][number, : len(tasks), ::2] = tasks[::-1]
        self._address = self._memory.data_ptr()
        self._native["initialize"](self._address)
        self._workers = [
            threading.Thread(
                target=self._work, args=[n % len(ranges)], name="modelbay-worker", daemon=True
            )
            for n in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        self._native["attach"](self._address)
        _attached.threads = len(self._workers) + 1
        try:
            yield
        finally:
            self._native["attach"](0)

    def close(self) -> None:
        self._native["stop"](self._address)
        for worker in self._workers:
            worker.join()

    def _work(self, own_range: int) -> None:
        self._native["work"](self._address, own_range)
