"""Paths as users give them."""

import os
from pathlib import Path


def user_path(name: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, since no shell does that in Python or after `--flag=`."""
    return Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user.
