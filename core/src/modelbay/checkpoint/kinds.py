"""Resolves a path or a hub id, and opens it as the right kind of `Folder`."""

import os
from pathlib import Path

from modelbay.checkpoint import lora
from modelbay.checkpoint.converted import MANIFEST, ConvertedFolder
from modelbay.checkpoint.folder import CHAT_CONFIG, Folder
from modelbay.checkpoint.gguf import names as gguf_names
from modelbay.checkpoint.hub.model import HubModel
from modelbay.checkpoint.hub.names import HubName
from modelbay.checkpoint.mlc import LISTINGS, MlcFolder
from modelbay.checkpoint.mlc_original import ConfigFile
from modelbay.errors import CheckpointError
from modelbay.paths import user_path


def locate(model: str, *, update: bool = False) -> tuple[Path, HubModel | None]:
    """The folder or GGUF file of a model that is given as a path or a hub id."""
    path = user_path(model)
    # Unlike Path's methods, these never raise.
    if (model and os.path.isdir(path)) or gguf_names.is_gguf(path):
        return path.absolute(), None
    if os.path.isfile(path):
        if path.name in ("config.json", CHAT_CONFIG, MANIFEST, lora.CONFIG):
            return path.absolute().parent, None
        raise CheckpointError(f"{model} is a file. Give the folder that holds its config.json.")
    if name := HubName.parse(model):
        remote = HubModel(name, update=update)
        return remote.fetch_config(), remote
    raise CheckpointError(
        f"{model!r:.200} is neither a folder, nor a GGUF file, nor a hub id such as org/name."
    )


def open_folder(path: Path) -> Folder:
    if os.path.isfile(path):
        from modelbay.checkpoint.gguf.folder import GgufFolder  # It imports the gguf package.

        return GgufFolder(path)
    plain = Folder(path)
    if plain.has_file(MANIFEST):
        return ConvertedFolder(path)
    config_only = plain.has_file(CHAT_CONFIG) and not plain.has_file("config.json")
    if config_only or any(map(plain.has_file, LISTINGS)):
        return MlcFolder(path)
    if (models := gguf_names.models_among(plain.file_names())) and not plain.weight_files():
        if len(models) > 1:
            raise CheckpointError(
                f"{path} has several models. Give one of its files: {', '.join(models):.2000}."
            )
        return open_folder(path / models[0]) if os.path.isfile(path / models[0]) else plain
    return plain


def open_original(name: str) -> Folder:
    """Open the settings of an original checkpoint: a JSON file, a folder or a hub id.

    No weights are fetched.
    """
    if os.path.isfile(file := user_path(name)):
        return ConfigFile(file.absolute())
    path, remote = locate(name)
    if remote is not None:
        remote.fetch_small_files()
    return Folder(path)


def open_adapter(name: str) -> lora.Adapter:
    path, remote = locate(name)
    if os.path.isfile(path):
        raise CheckpointError(f"{name} is a GGUF file. Use the adapter in PEFT's form.")
    (adapter := lora.Adapter(path)).check()
    if remote is not None:
        remote.fetch_small_files()
        remote.fetch_weights(adapter)
        adapter.is_private = remote.is_private
    return adapter
