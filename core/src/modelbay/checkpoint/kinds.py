"""Tells the kinds of model folder apart."""

from pathlib import Path

from modelbay.checkpoint.converted import MANIFEST, ConvertedFolder
from modelbay.checkpoint.folder import Folder


def open_folder(path: Path) -> Folder:
    return ConvertedFolder(path) if (path / MANIFEST).is_file() else Folder(path)
