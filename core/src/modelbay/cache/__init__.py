"""The folder of things made on first use. An entry is whole or absent, never half written."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from modelbay.cache import integrity
from modelbay.errors import ModelbayError
from modelbay.progress import notice

ABOUT = "about.json"
SEAL = "entry.json"


def home() -> Path:
    if chosen := os.environ.get("MODELBAY_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "modelbay"


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def code_digest(*paths: Path) -> str:
    """A hash of source files, and of all files in source folders."""
    digest = hashlib.sha256()
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.is_file() and "__pycache__" not in file.parts:
                digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()


def entry(
    kind: str, key: str, make: Callable[[Path], None], about: Mapping[str, str] | None = None
) -> Path:
    """The folder `kind/key`. If it is absent or damaged, `make` fills a new one first.

    `about` has the `model` and the `form` under which `modelbay cache` lists it.
    """
    folder = home() / kind / key
    if _is_whole(folder):
        mark_used(folder)
        return folder
    with locked(folder):
        if not _is_whole(folder):
            partial = folder.with_name(f"{key}.partial")
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                (partial / ABOUT).write_text(json.dumps(_with_full_path(about or {})))
                _seal(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def mark_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(folder)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing `folder`, and explain a failure to write it."""
    import filelock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder.with_name(f"{folder.name}.lock"))
        try:
            lock.acquire(timeout=2)
        except filelock.Timeout:
            notice("Waiting for another modelbay process that is making the same files...")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise ModelbayError(
            f"Cannot write to the cache at {home()}: {error.strerror or error}. "
            "Make room there, or set MODELBAY_HOME to a folder that you can write to."
        ) from error


def _with_full_path(about: Mapping[str, str]) -> dict[str, str]:
    model = os.path.expanduser(about.get("model", ""))
    folder = os.path.dirname(model) or "." if model.endswith(".json") else model
    name = os.path.abspath(folder) if os.path.exists(folder) else re.sub("^(?i:hf://)", "", model)
    return {**about, "model": name}


def _seal(folder: Path) -> None:
    seal = {file.name: integrity.marks_of(file) for file in sorted(folder.iterdir())}
    (folder / SEAL).write_text(json.dumps(seal))


def _is_whole(folder: Path) -> bool:
    try:
        seal = json.loads((folder / SEAL).read_bytes())
        return ABOUT in seal and all(integrity.is_intact(folder / n, m) for n, m in seal.items())
    except (OSError, ValueError, AttributeError, TypeError):
        return False
