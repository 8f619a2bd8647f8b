"""The source checkpoint of a delivery. It is read once for all its quantizations."""

import functools
import os
from pathlib import Path

from huggingface_hub import HfApi

from modelbay import cache
from modelbay.checkpoint.files import read_whole
from modelbay.checkpoint.hub.failures import explained
from modelbay.checkpoint.hub.model import HubModel
from modelbay.checkpoint.hub.store import HubCache
from modelbay.checkpoint.links import refuse_outside_link
from modelbay.errors import CheckpointError
from modelbay.pipeline import origin, shareable
from modelbay.pipeline.source import Source
from modelbay.shipping.delivery.record import CARD, LICENCE_FILE
from modelbay.shipping.delivery.spec import Model


class SourceCheckpoint:
    def __init__(self, model: Model) -> None:
        """Open the model without its weights; one on the hub, at its newest commit."""
        opened = Source.open(model.name, model.plugin, model.original_config, update=True)
        self.repository: str | None = None
        self.revision: str | None = None
        """A digest that names its commit and its variant, if it is on the hub."""
        self.is_restricted = False
        """Whether the hub keeps it private or gated."""
        self.documents: dict[str, bytes] = {}
        """Its model card and its licence files."""
        if opened.remote is not None:
            self._read_hub(opened.remote)
        elif os.path.isdir(model.name) or model.name.endswith(".json"):
            # The files beside a GGUF file, as in a folder of downloads, need not be about it.
            folder = Path(model.name) if os.path.isdir(model.name) else Path(model.name).parent
            self._read_documents(folder, [each.name for each in folder.iterdir() if each.is_file()])
        self.source = opened.fetched(weights=False)

    @functools.cached_property
    def weights_digest(self) -> str:
        """A digest of the weights. Computing it downloads and reads all of them."""
        folder = self.source.fetched(weights=True).folder
        if not folder.weights_are_here():
            folder.tensors()  # Raises an error that says what is missing.
        return origin.weights_digest(folder)

    @property
    def mode_mask(self) -> int:
        """The permission bits that keep delivered files as private as the checkpoint."""
        folder = self.source.folder
        known = folder.is_private is not None or folder.weights_are_here()
        return shareable.permission_mask(folder) if known else 0o777

    def _read_hub(self, remote: HubModel) -> None:
        """Fetch the card and licences. Never offline: a stale commit could undo a delivery."""
        name, store = remote.name, HubCache(remote.name.repository)
        with explained(name):
            info = HfApi().model_info(name.repository, revision=name.revision, timeout=30)
            if info.sha != remote.commit:
                raise CheckpointError(f"{name} has just changed on the hub. Run the command again.")
            names = [each.rfilename for each in info.siblings or () if _is_document(each.rfilename)]
            for each in names:
                if not (store.snapshot(remote.commit) / each).exists():
                    store.download(remote.commit, each)
        self.repository, self.is_restricted = name.repository, bool(info.private or info.gated)
        self.revision = cache.key_of(remote.commit, name.variant)
        self._read_documents(store.snapshot(remote.commit), names)

    def _read_documents(self, folder: Path, names: list[str]) -> None:
        for name in filter(_is_document, names):
            refuse_outside_link(folder, name)
            self.documents[name] = read_whole(folder / name)


def _is_document(name: str) -> bool:
    return name == CARD or bool(LICENCE_FILE.fullmatch(name))
