"""Tracks the entries that running processes use, so that `modelbay cache` does not remove them.

A holder lists its entries in `holds/<pid>-<random>.held` and locks the `.lock` file beside it. The
system drops that lock however the process ends, so a list whose lock is free is stale.
"""

import atexit
import contextlib
import contextvars
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from modelbay.cache.place import home


class Holds:
    """The entries that one user of the cache, such as an engine, has asked for."""

    def __init__(self) -> None:
        self._lists: dict[Path, _HoldFile] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Hold every entry that this thread uses within the block, until `release`."""
        token = _collector.set(self)
        try:
            yield
        finally:
            _collector.reset(token)

    def add(self, entry: Path) -> None:
        # A read-only cache needs no holds, since this user cannot remove anything from it.
        with contextlib.suppress(OSError), frozen():
            own = self._lists.get(root := home())
            if own is None or own.process != os.getpid() or not own.file.exists():
                holders()  # Removes the files of processes that were killed.
                own = self._lists[root] = _HoldFile(root)
            own.add(entry)

    def release(self) -> None:
        while self._lists:
            self._lists.popitem()[1].close()


class _HoldFile:
    """One `.held` file, which stays locked until it is closed."""

    def __init__(self, root: Path) -> None:
        self.process, self._root, self._entries = os.getpid(), root, set[Path]()
        self.file = root / "holds" / f"{self.process}-{os.urandom(4).hex()}.held"
        self._lock = filelock.FileLock(self.file.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()
        self.file.touch()
        _open[self.file] = self

    def add(self, entry: Path) -> None:
        if entry not in self._entries:
            with self.file.open("a", encoding="utf-8") as file:
                file.write(f"{entry.relative_to(self._root).as_posix()}\n")
            self._entries.add(entry)

    def close(self) -> None:
        if self.process != os.getpid():  # A forked child must not end its parent's holds.
            return
        for entry in self._entries:  # Its age counts from now, however long it was in use.
            mark_used(entry)
        _open.pop(self.file, None)
        self._lock.release()
        _discard(self.file)


_open: dict[Path, _HoldFile] = {}
_until_exit = Holds()
_collector: contextvars.ContextVar[Holds | None] = contextvars.ContextVar("holds", default=None)


def hold(entry: Path) -> None:
    """Protect an entry from removal. Call this before looking at the entry.

    Outside `Holds.collecting`, the hold lasts until the process exits.
    """
    (_collector.get() or _until_exit).add(entry)


def mark_used(entry: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(entry)


@contextlib.contextmanager
def frozen() -> Iterator[None]:
    """Keep every process from taking a new hold within the block."""
    home().mkdir(parents=True, exist_ok=True)
    (folder := home() / "holds").mkdir(exist_ok=True)
    with filelock.FileLock(folder / "all"):
        yield


def holders() -> dict[Path, list[int]]:
    """The ids of the other processes that hold each entry. Call this within `frozen`.

    Stale lists are removed on the way.
    """
    found: dict[Path, list[int]] = {}
    for file in (home() / "holds").glob("[0-9]*-*.held"):
        if file in _open:
            continue
        try:
            with filelock.FileLock(file.with_suffix(".lock"), blocking=False):
                _discard(file)
        except (filelock.Timeout, PermissionError):
            with contextlib.suppress(FileNotFoundError):  # The holder has just ended.
                for name in file.read_text(encoding="utf-8").splitlines():
                    found.setdefault(home() / name, []).append(int(file.name.partition("-")[0]))
    return found


def _discard(file: Path) -> None:
    for each in (file, file.with_suffix(".lock")):
        with contextlib.suppress(OSError):
            each.unlink()


@atexit.register
def _release_all() -> None:
    for each in list(_open.values()):
        each.close()
