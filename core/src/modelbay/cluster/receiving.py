"""A worker's weights file: found in its own cache, or received from the driver piece by piece."""

import queue
import shutil
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from modelbay import cache
from modelbay.errors import ModelbayError
from modelbay.manifest import Manifest
from modelbay.progress import in_bytes


class Receiver:
    """Fills a cache entry over several calls from the driver. `cache.entry` expects one function
    that makes the entry, so a thread waits inside that function until `finish`."""

    def __init__(self, key: str, part: Manifest, about: Mapping[str, str]) -> None:
        self._size = part.weight_offsets[-1] + part.weights[-1].nbytes
        self._opened: queue.SimpleQueue[Path | None] = queue.SimpleQueue()
        self._written = threading.Event()
        self._folder: Future[Path] = Future()
        threading.Thread(target=self._hold, args=(key, about), daemon=True).start()
        self._partial = self._opened.get()

    @property
    def is_needed(self) -> bool:
        return self._partial is not None

    def write(self, pieces: list[tuple[int, np.ndarray]]) -> None:
        assert self._partial is not None
        with self._partial.open("r+b") as file:
            for offset, piece in pieces:
                file.seek(offset)
                file.write(piece.data)

    def finish(self) -> Path:
        self._written.set()
        return self._folder.result() / "weights.bin"

    def _hold(self, key: str, about: Mapping[str, str]) -> None:
        try:
            self._folder.set_result(cache.entry("weights", key, self._make, about))
        except Exception as error:
            self._folder.set_exception(error)
        self._opened.put(None)

    def _make(self, out: Path) -> None:
        if self._size > (free := shutil.disk_usage(out).free):
            raise ModelbayError(
                f"Its weights take {in_bytes(self._size)}, but {cache.home()} has "
                f"{in_bytes(free)} free. Make room there, or set MODELBAY_HOME on that node."
            )
        with (out / "weights.bin").open("wb") as file:
            file.truncate(self._size)
        self._opened.put(out / "weights.bin")
        self._written.wait()
