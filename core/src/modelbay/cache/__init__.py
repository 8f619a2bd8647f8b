"""The disk cache of compiled libraries, packed weights and other things made on first use.

An entry is a folder that is either complete or absent, never half written.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import filelock

from modelbay.cache import integrity
from modelbay.cache.holds import Holds, hold, mark_used
from modelbay.cache.place import history_file, home
from modelbay.errors import ModelbayError
from modelbay.paths import user_path
from modelbay.progress import notice

__all__ = ["Holds", "history_file", "hold", "home", "mark_used"]

ABOUT = "about.json"
"""The file that says which model an entry belongs to."""
SEAL = "entry.json"
"""The file, written last, with the size, mtime and checksum of an entry's other files."""
PRIVATE = 0o700
"""The mode of the cache's folders. They hold copies of weights that others may not read."""


def key_of(*parts: object) -> str:
    """A hash of the parts' `repr`, which must therefore be the same in every process."""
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

    `about` has the `model` and the `form` (such as a quantization) that `modelbay cache` lists.
    """
    hold(folder := home() / kind / key)
    if _is_intact(folder):
        mark_used(folder)
        return folder
    with locked(folder):
        if not _is_intact(folder):
            partial = folder.with_name(f"{key}.partial")
            for stale in (folder, partial):
                shutil.rmtree(stale, ignore_errors=True)
            partial.mkdir(PRIVATE)
            try:
                make(partial)
                (partial / ABOUT).write_text(json.dumps(_with_full_path(about or {})))
                _seal(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing `folder`, and explain a failure to write it."""
    with writing():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            (home() / "weights").chmod(PRIVATE)  # Also protects the entries that exist already.
        with file_lock(folder.with_name(f"{folder.name}.lock"), "making the same files"):
            yield


@contextlib.contextmanager
def file_lock(file: Path, activity: str) -> Iterator[None]:
    """Lock `file`. If that takes a while, say what the other process is doing."""
    lock = filelock.FileLock(file)
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        notice(f"Waiting for another modelbay process that is {activity}...")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turn an `OSError` into advice about the cache's location."""
    try:
        yield
    except OSError as error:
        raise ModelbayError(
            f"Cannot write to the cache at {home()}: {error.strerror or error}. "
            "Make room there, or set MODELBAY_HOME to a folder that you can write to."
        ) from error


def without_hub_prefix(name: str) -> str:
    return re.sub(r"^(?i:hf://)|^https://huggingface\.co/", "", name).rstrip("/")


def model_names(name: str) -> tuple[str, str]:
    """The two names that a model may be listed under: as an absolute path, and as a hub id."""
    path = user_path(name)
    folder = path.parent if path.suffix == ".json" else path
    return os.path.abspath(folder), without_hub_prefix(name)


def _with_full_path(about: Mapping[str, str]) -> dict[str, str]:
    folder, hub_id = model_names(about.get("model", ""))
    return {**about, "model": folder if about.get("model") and os.path.exists(folder) else hub_id}


def _seal(folder: Path) -> None:
    seal = {}
    for file in sorted(folder.iterdir()):
        file.chmod(0o600)
        seal[file.name] = integrity.fingerprint_of(file)
    (folder / SEAL).write_text(json.dumps(seal))


def _is_intact(folder: Path) -> bool:
    try:
        seal = json.loads((folder / SEAL).read_bytes())
        return ABOUT in seal and all(integrity.is_intact(folder / n, m) for n, m in seal.items())
    except (OSError, ValueError, AttributeError, TypeError):
        return False
