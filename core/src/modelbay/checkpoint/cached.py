"""Lists the cached models that can run without a download."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from modelbay import cache
from modelbay.cache import inventory
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.gguf.names import is_gguf
from modelbay.checkpoint.hub.model import HubModel
from modelbay.checkpoint.hub.names import HubName
from modelbay.checkpoint.kinds import open_folder
from modelbay.errors import ModelbayError
from modelbay.paths import user_path

_PULLED, _OPTIONS = "pulled", "options.json"


@attrs.frozen(kw_only=True)
class CachedModel:
    source: str
    """A hub id, or a folder's absolute path."""
    pulled_with: Mapping[str, str]
    """The engine options that the last `modelbay pull` of it was given."""
    packed_as: str | None
    """The quantization in which the model was last used."""
    is_quantized: bool
    """Whether the checkpoint itself is stored in a quantization scheme."""


def record_pull(source: str, options: Mapping[str, str]) -> None:
    """Save the engine options of a `modelbay pull`, for a server that loads the model later."""

    def write(out: Path) -> None:
        (out / _OPTIONS).write_text(json.dumps(options))

    key = cache.key_of(cache.model_names(source), sorted(options.items()))
    cache.entry(_PULLED, key, write, {"model": source})


def mark_pull_used(source: str) -> None:
    """Keep `cache remove --unused-for` from removing the options of a model that is in use."""
    own = [entry for entry in inventory.entries(kinds=[_PULLED]) if entry.model == source]
    if own:
        cache.mark_used(max(own, key=lambda entry: entry.used).path)


def cached_models() -> list[CachedModel]:
    """The models that modelbay has used, and whose weights are on this machine.

    Other models in the Hugging Face cache are left out, since a server should not offer them.
    """
    entries: dict[str, list[inventory.CacheEntry]] = {}
    for entry in inventory.entries(kinds=("listings", "weights", _PULLED)):
        if entry.form != "unfinished":
            entries.setdefault(entry.model, []).append(entry)
    found = []
    for source, own in entries.items():
        with contextlib.suppress(ModelbayError, OSError, ValueError):  # Such as an adapter.
            folder = local_folder(source)
            if folder and folder.model_type() and folder.weights_are_here():
                found.append(_read(source, folder, sorted(own, key=lambda entry: -entry.used)))
    return found


def local_folder(source: str) -> Folder | None:
    """Open whatever part of a model is on this machine, without contacting the hub."""
    path = user_path(source)
    if not os.path.exists(path) and (name := HubName.parse(source)):
        cached = HubModel(name).cached_path()
        return open_folder(cached) if cached else None
    if os.path.isfile(path) and not is_gguf(path):
        path = path.parent
    return open_folder(path.absolute()) if source and os.path.exists(path) else None


def _read(source: str, folder: Folder, newest_first: Sequence[inventory.CacheEntry]) -> CachedModel:
    pulls = (
        json.loads((e.path / _OPTIONS).read_bytes()) for e in newest_first if e.kind == _PULLED
    )
    # A form of several words, such as "q4 as float32", was made for a check or for one worker.
    forms = (e.form for e in newest_first if e.kind == "weights" and len(e.form.split()) == 1)
    return CachedModel(
        source=source,
        pulled_with=next(pulls, {}),
        packed_as=next(forms, None),
        is_quantized=folder.stored_scheme() is not None,
    )
