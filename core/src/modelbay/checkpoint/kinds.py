"""Tells the kinds of model folder apart."""

from pathlib import Path

from modelbay.checkpoint.converted import CHAT_CONFIG, MANIFEST, ConvertedFolder
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.mlc import LISTINGS, MlcFolder


def open_folder(path: Path) -> Folder:
    plain = Folder(path)
    if plain.has_file(MANIFEST):
        return ConvertedFolder(path)
    config_only = plain.has_file(CHAT_CONFIG) and not plain.has_file("config.json")
    return MlcFolder(path) if config_only or any(map(plain.has_file, LISTINGS)) else plain
