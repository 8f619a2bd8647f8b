"""Checks a model's symbolic links. One from git or an archive can lead to any private file."""

import os
import re
from pathlib import Path

from modelbay.errors import CheckpointError

# The second form is the store that huggingface_hub shares among repositories.
_HUB_BLOB = re.compile(r".*/(models--[^/]+/blobs/[^/]+|blobs/([0-9a-f]{2})/\2[0-9a-f]{62})")


def refuse_outside_link(folder: Path, name: str) -> None:
    """Refuse a link that leads out of the folder, unless it leads to a blob in the hub's cache."""
    root, target = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / name))
    if target.is_relative_to(root) or not os.path.exists(target):  # A read reports a broken link.
        return
    own_blobs = [each.with_name("blobs") for each in root.parents if each.name == "snapshots"]
    if target.parent not in own_blobs and not _HUB_BLOB.fullmatch(target.as_posix()):
        raise CheckpointError(
            f"{folder / name} is a link to {target}, outside the model's folder. If that file "
            "belongs to the model, put a copy in the link's place, or copy the folder with cp -rL."
        )
