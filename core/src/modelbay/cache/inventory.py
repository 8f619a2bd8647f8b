"""What the cache holds."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import attrs

from modelbay import cache

_KEY = re.compile(r"[0-9a-f]{24}(\.partial)?")


@attrs.frozen(kw_only=True)
class Entry:
    id: str
    kind: str
    model: str
    form: str
    bytes: int
    used: float
    path: Path

    def is_named(self, name: str) -> bool:
        bare = re.sub("^(?i:hf://)", "", name)
        folder = os.path.abspath(os.path.expanduser(name))
        return bool(name) and (name == self.id or self.model in (bare, folder))

    def remove(self) -> None:
        """It waits for whoever is making the entry. A model that is running keeps its files."""
        with cache.locked(self.path.with_name(self.path.name.removesuffix(".partial"))):
            (self.path / cache.SEAL).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path)


def entries() -> list[Entry]:
    """Only folders that modelbay made: MODELBAY_HOME may hold a user's own files too."""
    found = []
    for folder in cache.home().glob("*/*/"):
        downloaded = folder.parent.name == "downloads" and (folder / ".listing.json").exists()
        sealed = folder.suffix == ".partial" or (folder / cache.SEAL).exists()
        if downloaded or (sealed and _KEY.fullmatch(folder.name)):
            with contextlib.suppress(OSError):
                found.append(_read(folder, downloaded))
    return sorted(found, key=lambda entry: (entry.model, entry.kind, entry.form, entry.used))


def _read(folder: Path, downloaded: bool) -> Entry:
    about = {"model": folder.name.replace("--", "/", 1)} if downloaded else {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        about |= {} if downloaded else json.loads((folder / cache.ABOUT).read_bytes())
    return Entry(
        id=cache.key_of(folder.name)[:8] if downloaded else folder.name[:8],
        kind=folder.parent.name,
        model=str(about.get("model", "")),
        form="unfinished" if folder.suffix == ".partial" else str(about.get("form", "")),
        bytes=sum(file.lstat().st_size for file in folder.rglob("*") if not file.is_dir()),
        used=folder.stat().st_mtime,
        path=folder,
    )
