"""From what a user names to the kind of folder that it is."""

import os
from pathlib import Path

from modelbay.checkpoint.converted import MANIFEST, ConvertedFolder
from modelbay.checkpoint.folder import CHAT_CONFIG, Folder
from modelbay.checkpoint.hub import locate
from modelbay.checkpoint.lora import Adapter
from modelbay.checkpoint.mlc import LISTINGS, MlcFolder
from modelbay.checkpoint.mlc_original import ConfigFile
from modelbay.paths import user_path


def open_folder(path: Path) -> Folder:
    plain = Folder(path)
    if plain.has_file(MANIFEST):
        return ConvertedFolder(path)
    config_only = plain.has_file(CHAT_CONFIG) and not plain.has_file("config.json")
    return MlcFolder(path) if config_only or any(map(plain.has_file, LISTINGS)) else plain


def open_original(name: str) -> Folder:
    """A checkpoint's settings, from a JSON file, a folder or the hub. No weights are fetched."""
    if os.path.isfile(file := user_path(name)):
        return ConfigFile(file.absolute())
    path, remote = locate(name)
    if remote is not None:
        remote.fetch_small_files()
    return Folder(path)


def open_adapter(name: str) -> Adapter:
    path, remote = locate(name)
    (adapter := Adapter(path)).check()
    if remote is not None:
        remote.fetch_small_files()
        remote.fetch_weights(adapter)
    return adapter
