"""Checkpoints from the Hugging Face hub, kept as plain folders in the cache.

A model stays at the revision at which it was first fetched. Once its files are here, using it
needs no network.
"""

import contextlib
import json
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from modelbay import cache, progress
from modelbay.cache.integrity import is_intact, marks_of
from modelbay.cache.inventory import LISTING, MARKS
from modelbay.checkpoint import lora
from modelbay.checkpoint.converted import MANIFEST, SHAPES, TEMPLATE, ConvertedFolder
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, Folder, refuse_gguf
from modelbay.checkpoint.mlc import LISTINGS
from modelbay.checkpoint.quantized.declared import SIDE_FILES
from modelbay.errors import CheckpointError, describe
from modelbay.paths import user_path

_CONFIGS = ("config.json", MANIFEST, SHAPES, CHAT_CONFIG, *LISTINGS, *SIDE_FILES, lora.CONFIG)
_NETWORK = (ConnectionError, TimeoutError)

may_download = True
"""Off in a process that loads a model because a server's client asked for it."""


class UnreachableError(CheckpointError):
    """The hub gave no answer about the model."""


def hub_id(model: str) -> str | None:
    name = cache.without_hub_prefix(model)
    return name if re.fullmatch(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", name, re.ASCII) else None


class HubModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = cache.home() / "downloads" / name.replace("/", "--")
        self._listing, self._marks = self.path / LISTING, self.path / MARKS

    @property
    def pinned_revision(self) -> str | None:
        """The revision that the cache holds, if it holds any. This asks nothing of the hub."""
        return listed[0] if (listed := self._listed()) else None

    def fetch_config(self) -> None:
        """Whatever tells the kind of folder, its architecture and its quantization."""
        cache.hold(self.path)
        self._fetch(_CONFIGS)
        cache.mark_used(self.path)
        if not any(name in self._revision()[1] for name in _CONFIGS):
            refuse_gguf(self._revision()[1])

    def fetch_small_files(self) -> None:
        """The tokenizer, the template and the other settings."""
        self._fetch([*sorted(SMALL_FILES), TEMPLATE])

    def fetch_weights(self, folder: Folder) -> None:
        """`folder` is this model's, which knows how its kind stores weights."""
        files = self._revision()[1]
        if not isinstance(folder, ConvertedFolder):
            if (entry := folder.weights_entry(files)) is None:
                refuse_gguf(files)
                raise CheckpointError(
                    f"{self.name} has no {' or '.join(folder.weight_names)} on the hub. "
                    "Choose a repository that holds the weights in transformers' format."
                )
            self._fetch([entry])
        self._fetch(folder.weight_files())

    def mend_weights(self, folder: Folder) -> None:
        """Read the weights in full, as a start does not, and fetch again those that are damaged."""
        self._fetch(folder.weight_files(), thorough=True)

    def _revision(self) -> tuple[str, list[str]]:
        if listed := self._listed():
            return listed
        self._check_may_download("files")
        import huggingface_hub

        with self._explained():
            info = huggingface_hub.HfApi().model_info(self.name, timeout=30)
        files = [sibling.rfilename for sibling in info.siblings or ()]
        with cache.locked(self.path):
            self.path.mkdir(cache.PRIVATE, exist_ok=True)
            if self._listed() is None:  # Else another process chose the revision meanwhile.
                listing = {"revision": info.sha, "files": files, "private": bool(info.private)}
                _write(self._listing, listing)
        return self._listed() or (str(info.sha), files)

    def _listed(self) -> tuple[str, list[str]] | None:
        match _read(self._listing):
            case {"revision": str(revision), "files": list(files)}:
                return revision, files
        return None

    def _fetch(self, wanted: Sequence[str], thorough: bool = False) -> None:
        revision, files = self._revision()
        if not (missing := self._missing([name for name in wanted if name in files], thorough)):
            return
        self._check_may_download(missing[0])
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        progress.stage("Downloading")
        if not progress.on_terminal():
            progress.notice(f"Downloading {', '.join(missing)}...")
            disable_progress_bars()
        with cache.locked(self.path), self._explained():
            for left in self.path.rglob("*.incomplete"):  # By a killed process; never resumed.
                left.unlink()
            for name in self._missing(missing, thorough):  # Another process may have been first.
                (self.path / name).unlink(missing_ok=True)
                # The hub's client renames a file into place when it is whole.
                huggingface_hub.hf_hub_download(
                    self.name, name, revision=revision, local_dir=self.path
                )
                _write(self._marks, _read(self._marks) | {name: marks_of(self.path / name)})

    def _check_may_download(self, missing: str) -> None:
        if not may_download:
            raise CheckpointError(
                f"The cache lacks {self.name}'s {missing}, and the server downloads nothing. On "
                f"its machine, run: modelbay pull {self.name}"
            )

    def _missing(self, names: Sequence[str], thorough: bool) -> list[str]:
        """Those that are absent or damaged."""
        marks = _read(self._marks)
        return [n for n in names if not is_intact(self.path / n, marks.get(n), thorough=thorough)]

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", "Not enough free disk space")  # An error follows.
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not isinstance(error, _NETWORK):
                raise  # The disk's fault, which the cache explains.
            raise self._explanation(error) from error

    def _explanation(self, error: BaseException) -> CheckpointError:
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError):  # It only wraps what went wrong.
            error = error.__cause__ or error
        name, status = self.name, getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then log in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(
                f"The hub no longer has the revision at which {name} was first fetched. To start "
                f"again from the newest:\n  modelbay cache remove {name}"
            )
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return CheckpointError(
                f"{name} is not a folder here, and the hub does not give it to you"
                f"{f' (HTTP {status})' if status else ''}. Check the name; for a private model, "
                "log in with `hf auth login`."
            )
        cause, advice = describe(error), "Check the connection"
        if isinstance(error, errors.OfflineModeIsEnabled):
            cause, advice = "the files are not in the cache", "Unset HF_HUB_OFFLINE"
        elif status == 429:
            cause, advice = "the hub limits your requests", "Wait, or log in with `hf auth login`,"
        elif status:
            cause, advice = f"HTTP {status}", "Wait a while"
        return UnreachableError(
            f"Cannot download {name} ({cause}). {advice} and run the command again; the files "
            "that arrived are kept."
        )


def _read(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads(file.read_bytes()))
    return {}


def _write(file: Path, values: dict[str, Any]) -> None:
    (partial := file.with_suffix(".partial")).write_text(json.dumps(values))
    partial.replace(file)


def is_public_download(folder: Path) -> bool | None:
    """Whether anyone could fetch it from the hub. `None` for a folder that is no download."""
    listing = _read(folder / LISTING) if folder.parent == cache.home() / "downloads" else {}
    return not listing.get("private") if listing else None


def _cached_by_others(name: str) -> Path | None:
    """The model in the cache that transformers and `hf download` fill."""
    import huggingface_hub

    for config in ("config.json", CHAT_CONFIG, lora.CONFIG):
        with contextlib.suppress(OSError, ValueError):
            if isinstance(file := huggingface_hub.try_to_load_from_cache(name, config), str):
                return Path(file).parent
    return None


def locate(model: str) -> tuple[Path, HubModel | None]:
    """The folder of a model that is given as a path or a hub id."""
    path = user_path(model)
    if model and os.path.isdir(path):  # Unlike Path's methods, these never raise.
        return path.absolute(), None
    if os.path.isfile(path):
        if path.name in ("config.json", CHAT_CONFIG, MANIFEST, lora.CONFIG):
            return path.absolute().parent, None
        refuse_gguf([path.name])
        raise CheckpointError(f"{model} is a file. Give the folder that holds its config.json.")
    if name := hub_id(model):
        remote = HubModel(name)
        try:
            remote.fetch_config()
        except UnreachableError:
            if (snapshot := _cached_by_others(name)) is None:
                raise
            progress.notice(f"The hub cannot be reached, so the copy in {snapshot} is used.")
            return snapshot, None
        return remote.path, remote
    raise CheckpointError(f"{model!r:.200} is neither a folder nor a hub id such as org/name.")
