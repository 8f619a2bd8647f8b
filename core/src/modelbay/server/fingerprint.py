"""Tells whether a model's files are still the ones that were loaded under its id."""

import contextlib
import hashlib
import os
from pathlib import Path

from modelbay.checkpoint.gguf.names import parts_of
from modelbay.checkpoint.hub.model import HubModel
from modelbay.checkpoint.hub.names import HubName
from modelbay.errors import ModelbayError
from modelbay.server.names import FILE_OPTIONS, local_path
from modelbay.server.settings import ServedModel

Stamps = dict[str, object]
"""Maps each file or hub id to a value that changes with its content."""

_LARGEST_HASHED = 16 << 20
_MODEL_FILES = (
    "*.json",
    "*.jinja",
    "*.model",
    "*.tiktoken",
    "merges.txt",
    "*vocab*.txt",
    "1_Pooling/*.json",
    "*.safetensors",
    "*.bin",
    "*.gguf",
)


class ReplacedError(ModelbayError):
    """The model's files have changed since its first worker loaded them."""


class Fingerprint:
    """The identity of one model's files, shared by its replicas.

    The methods read files, so call them in a thread.
    """

    def __init__(self, model: ServedModel) -> None:
        files = [str(given) for name in FILE_OPTIONS if (given := model.options.get(name))]
        self._sources = [model.source, *files, *model.adapters.values()]
        self._loaded: Stamps | None = None

    def is_current(self) -> bool:
        return self._take() == self._loaded

    def before_loading(self) -> Stamps:
        """Stamp the files, and refuse any that have changed since the first load. A missing file is
        left to the worker, which reports it or downloads it again."""
        now = self._take()
        if self._loaded is not None:
            self._refuse_any(_differing(now, self._loaded))
        return now

    def after_loading(self, before: Stamps) -> None:
        """Record the files that a worker has loaded, unless they changed in the meantime."""
        now = self._take()
        if self._loaded is not None:
            self._refuse_any(_differing(now, self._loaded) + _differing(self._loaded, now))
        elif changed := _differing(before, now):
            raise ModelbayError(f"{changed[0]} changed while the model loaded. Try again.")
        self._loaded = now

    def _take(self) -> Stamps:
        return {name: stamp for source in self._sources for name, stamp in _stamps(source).items()}

    @staticmethod
    def _refuse_any(changed: list[str]) -> None:
        if changed:
            raise ReplacedError(
                f"{changed[0]} has changed since the model was loaded, so another model might "
                "answer under its id. Send the server SIGHUP to serve the new files, or put the "
                "old ones back."
            )


def _differing(these: Stamps, those: Stamps) -> list[str]:
    return sorted(name for name, stamp in these.items() if those.get(name) != stamp)


def _stamps(source: str) -> Stamps:
    if (path := local_path(source)) is None:
        commit = (name := HubName.parse(source)) and HubModel(name).cached_commit
        return {source: commit} if commit else {}
    stamps: Stamps = {}
    with contextlib.suppress(OSError):
        inside = [file for pattern in _MODEL_FILES for file in Path(path).glob(pattern)]
        parts = [Path(path).parent / name for name in parts_of(Path(path).name)]
        for file in filter(os.path.isfile, [*parts, *inside]):
            with contextlib.suppress(OSError):
                stamps[str(file)] = _stamp(file)
    return stamps


def _stamp(file: Path) -> object:
    status = file.stat()
    if status.st_size > _LARGEST_HASHED:
        # The inode counts too: a fine-tune has its base model's size, and perhaps its mtime.
        return status.st_size, status.st_mtime_ns, status.st_ino
    return hashlib.sha256(file.read_bytes()).digest()
