"""A model on the hub, at one commit. Only the files that a step needs are fetched.

A model stays at the commit that the cache has for its revision. Once its files are there, using it
needs no network.
"""

import fnmatch
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

from modelbay import cache, progress
from modelbay.checkpoint import lora
from modelbay.checkpoint.converted import MANIFEST, SHAPES, TEMPLATE, ConvertedFolder
from modelbay.checkpoint.files import inside
from modelbay.checkpoint.folder import CHAT_CONFIG, SMALL_FILES, TOKEN_LISTS, Folder
from modelbay.checkpoint.gguf import names as gguf_names
from modelbay.checkpoint.hub.failures import explained
from modelbay.checkpoint.hub.names import HubName
from modelbay.checkpoint.hub.store import COMMIT, HubCache
from modelbay.checkpoint.mlc import LISTINGS
from modelbay.checkpoint.quantized.declared import SIDE_FILES
from modelbay.errors import CheckpointError

_CONFIGS = (
    "config.json",
    "1_Pooling/config.json",
    MANIFEST,
    SHAPES,
    CHAT_CONFIG,
    lora.CONFIG,
    *LISTINGS,
    *SIDE_FILES,
)
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt")
_LISTING = "listing.json"

may_download = True
"""False in a process that loads a model on a client's request, which must not download."""


class _Listing(TypedDict):
    """The files of a repository at one commit."""

    commit: str
    files: list[str]
    private: NotRequired[bool]
    failure: NotRequired[CheckpointError]
    """Set if the hub did not answer. `files` then has only those in the cache."""


class HubModel:
    def __init__(self, name: HubName, *, update: bool = False) -> None:
        """With `update`, the hub is asked for the revision's commit even if the cache has one."""
        self.name, self._store = name, HubCache(name.repository)
        self._revision, self._update = name.revision or "main", update
        self._gguf: str | None = None

    @property
    def cached_commit(self) -> str | None:
        """The revision's commit according to the cache, without contacting the hub."""
        return self._store.commit_of(self._revision)

    @property
    def commit(self) -> str:
        return str(self._listing["commit"])

    @property
    def is_private(self) -> bool | None:
        return self._listing.get("private")

    def cached_path(self) -> Path | None:
        """The cached folder or GGUF file, if there is one, without contacting the hub."""
        if (commit := self.cached_commit) is None or not (files := self._store.files(commit)):
            return None
        return self._store.snapshot(commit) / (self._choose_gguf(files) or "")

    def fetch_config(self) -> Path:
        """Fetch the files that give the kind and architecture. Return the folder or GGUF file."""
        self._gguf = self._choose_gguf(self._files)
        if self._gguf is not None:
            self._fetch(gguf_names.parts_of(self._gguf))
        else:
            self._fetch(_CONFIGS)
        if self.cached_commit is None:
            self.keep_commit()
        return self._store.snapshot(self.commit) / (self._gguf or "")

    def keep_commit(self) -> None:
        """Point the cached revision at this commit, for other tools too."""
        with explained(self.name):
            self._store.point(self._revision, self.commit)

    def fetch_small_files(self) -> None:
        """Fetch the tokenizer, the template and the other settings."""
        if self._gguf is None:
            self._fetch([*sorted(SMALL_FILES), TEMPLATE, *fnmatch.filter(self._files, TOKEN_LISTS)])
        elif towers := gguf_names.towers_among(self._files):
            gguf_names.mention_unused(towers[0])

    def fetch_weights(self, folder: Folder) -> None:
        """Fetch the weights. `folder` is this model's, and knows which files hold them."""
        if self._gguf is not None:
            return
        if not isinstance(folder, ConvertedFolder):
            if (entry := folder.weights_entry(self._files)) is None:
                self._raise_if_unlisted()
                raise CheckpointError(
                    f"{self.name} has no {' or '.join(folder.weight_names)} on the hub. "
                    "Choose a repository that holds the weights in transformers' format."
                )
            self._fetch([entry])
        if not set(folder.weight_files()) <= set(self._files):
            self._raise_if_unlisted()
        self._fetch(folder.weight_files())

    def repair_weights(self, folder: Folder) -> None:
        """Hash the weights, which a normal start does not, and download damaged files again."""
        names = gguf_names.parts_of(self._gguf) if self._gguf else folder.weight_files()
        for name in names:
            if name in self._files and self._store.is_damaged(self.commit, name):
                progress.notice(f"{self._store.snapshot(self.commit) / name} is damaged.")
                self._download([name], again=True)

    def _choose_gguf(self, files: Sequence[str]) -> str | None:
        """The GGUF file to use, or `None` if the model is not to be read from one.

        A config.json decides nothing, since many repositories with only GGUF weights have one too.
        """
        only = gguf_names.models_among(files) and not any(n.endswith(_OTHER_WEIGHTS) for n in files)
        if not only and not self.name.variant:
            return None
        chosen = gguf_names.choose(self.name.repository, files, self.name.variant)
        return inside(chosen, "The hub")

    @property
    def _files(self) -> list[str]:
        return list(self._listing["files"])

    @functools.cached_property
    def _listing(self) -> _Listing:
        """The commit's files, asked of the hub once. If that fails, those in the cache."""
        commit = self.cached_commit
        try:
            if commit is None or self._update:
                listing = self._fetch_listing(self._revision)
                return self._cached_listing(listing["commit"], listing)
            return self._cached_listing(commit)
        except CheckpointError as error:
            if commit is None or not (files := self._store.files(commit)):
                raise
            if may_download and (self._update or not _is_offline()):
                progress.notice(
                    f"The hub does not answer for {self.name}; the cache's copy is used."
                )
            return {"commit": commit, "files": files, "failure": error}

    def _cached_listing(self, commit: str, known: _Listing | None = None) -> _Listing:
        def write(out: Path) -> None:
            (out / _LISTING).write_text(json.dumps(known or self._fetch_listing(commit)))

        key = cache.key_of(self.name.repository, commit)
        entry = cache.entry("listings", key, write, {"model": str(self.name)})
        listing: _Listing = json.loads((entry / _LISTING).read_bytes())
        return listing | {"commit": commit}

    def _fetch_listing(self, revision: str) -> _Listing:
        self._check_may_download("files")
        import huggingface_hub

        with explained(self.name):
            info = huggingface_hub.HfApi().model_info(
                self.name.repository, revision=None if revision == "main" else revision, timeout=10
            )
        if not COMMIT.fullmatch(commit := info.sha or ""):
            raise CheckpointError(f"The hub names no commit for {self.name}. Check HF_ENDPOINT.")
        files = [sibling.rfilename for sibling in info.siblings or ()]
        return {"commit": commit, "files": files, "private": bool(info.private)}

    def _raise_if_unlisted(self) -> None:
        """Raise the hub's failure, if any: a file that seems absent may only be uncached."""
        if failure := self._listing.get("failure"):
            raise failure

    def _fetch(self, wanted: Sequence[str]) -> None:
        snapshot, files = self._store.snapshot(self.commit), set(self._files)
        if missing := [name for name in wanted if name in files and not (snapshot / name).exists()]:
            self._download(missing)

    def _download(self, names: Sequence[str], again: bool = False) -> None:
        self._check_may_download(names[0])
        from huggingface_hub.utils.tqdm import disable_progress_bars

        progress.stage("Downloading")
        if not progress.on_terminal():
            progress.notice(f"Downloading {', '.join(names)}...")
            disable_progress_bars()
        with explained(self.name):
            self._store.create(self.commit, private=bool(self.is_private))
            for name in names:
                self._store.download(self.commit, name, again=again)

    def _check_may_download(self, missing: str) -> None:
        if not may_download:
            raise CheckpointError(
                f"The cache lacks {self.name}'s {missing}, and the server downloads nothing. On "
                f"its machine, run: modelbay pull {self.name}"
            )


def _is_offline() -> bool:
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)
