"""Lists, verifies and removes the cache's entries."""

import contextlib
import json
import re
import shutil
from collections.abc import Collection
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.cache import holds, integrity
from modelbay.cache.place import HISTORY
from modelbay.errors import ModelbayError

_KEY = re.compile(r"[0-9a-f]{24}(\.partial)?")


@attrs.frozen(kw_only=True)
class CacheEntry:
    id: str
    kind: str
    model: str
    form: str
    """What sets it apart from the model's other entries, such as a quantization."""
    bytes: int
    used: float
    """The time of its last use."""
    path: Path

    def is_named(self, name: str) -> bool:
        return bool(name) and (name == self.id or self.model in cache.model_names(name))

    def remove(self) -> list[int]:
        """Remove the entry. If other processes use or write it, keep it and return their ids."""
        with cache.writing(), holds.frozen(), contextlib.suppress(FileNotFoundError):
            whole = self.path.with_name(self.path.name.removesuffix(".partial"))
            if users := holds.holders().get(whole):
                return sorted(set(users))
            if self.kind == "history":
                self.path.unlink()
                return []
            (self.path / cache.SEAL).unlink(missing_ok=True)
            shutil.rmtree(self.path)
            whole.with_name(f"{whole.name}.lock").unlink()
        return []

    def discard_damaged(self) -> list[Path]:
        """Hash every file, and discard and return the damaged ones. The next use remakes them."""
        if self.kind == "history" or self.form == "unfinished":
            return []
        if not self._damaged():
            return []
        with cache.locked(self.path):
            damaged = self._damaged()  # Another process may have been making it again.
            for file in damaged:
                if file.name == cache.SEAL:
                    file.write_text("{}")  # Without a seal, the entry would not be listed.
                else:
                    file.unlink(missing_ok=True)
            return damaged

    def _damaged(self) -> list[Path]:
        seal = self.path / cache.SEAL
        try:
            fingerprints = dict(json.loads(seal.read_bytes()))
        except FileNotFoundError:  # Removed meanwhile.
            return []
        except OSError as error:
            raise ModelbayError(f"Cannot read {seal}: {error.strerror}.") from error
        except (ValueError, TypeError):
            return [seal]
        named = {file: file.relative_to(self.path).as_posix() for file in self.path.rglob("*")}
        return [
            file
            for file, name in sorted(named.items())
            if name in fingerprints
            and not integrity.is_intact(file, fingerprints[name], thorough=True)
        ]


def entries(kinds: Collection[str] | None = None) -> list[CacheEntry]:
    """The cache's entries. A user's own files under MODELBAY_HOME are never listed."""
    found = []
    if kinds is None or "history" in kinds:
        with contextlib.suppress(OSError):
            found.append(_history())
    for folder in (each for kind in kinds or ["*"] for each in cache.home().glob(f"{kind}/*/")):
        sealed = folder.suffix == ".partial" or (folder / cache.SEAL).exists()
        if sealed and _KEY.fullmatch(folder.name):
            with contextlib.suppress(OSError):
                found.append(_read(folder))
    return sorted(found, key=lambda entry: (entry.model, entry.kind, entry.form, entry.used))


def _history() -> CacheEntry:
    status = (file := cache.home() / HISTORY).stat()
    size, used = status.st_size, status.st_mtime
    return CacheEntry(
        id="history", kind="history", model="", form="", bytes=size, used=used, path=file
    )


def _read(folder: Path) -> CacheEntry:
    about = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        about = dict(json.loads((folder / cache.ABOUT).read_bytes()))
    return CacheEntry(
        id=folder.name[:8],
        kind=folder.parent.name,
        model=str(about.get("model", "")),
        form="unfinished" if folder.suffix == ".partial" else str(about.get("form", "")),
        bytes=sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir()),
        used=folder.stat().st_mtime,
        path=folder,
    )
