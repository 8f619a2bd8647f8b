"""Tells the kinds of model folder apart."""

from pathlib import Path

from modelbay.checkpoint.folder import Folder


def open_folder(path: Path) -> Folder:
    return Folder(path)
