"""Records which checkpoint a converted folder came from, so that `convert` never mixes two.

The manifest's `origin` has digests of the checkpoint's `config`, of its `settings` (tokenizer,
template and the like) and, if they were downloaded, of its weights (`checkpoint`). Once the folder
has weights, `weights` covers those with the `adapter` and the calibration text. None depends on a
path or a time, so a checkpoint may be moved or downloaded again.
"""

import concurrent.futures
import json
from collections.abc import Mapping

from modelbay import cache
from modelbay.cache.integrity import checksum_of
from modelbay.checkpoint.checksums import small_checksum
from modelbay.checkpoint.folder import ADAPTER_CONFIG, Folder
from modelbay.json_types import Json
from modelbay.pipeline import shareable


def config_digest(folder: Folder) -> str:
    values = shareable.unquantized(folder.settings("config.json").values)
    return cache.key_of(json.dumps(values, sort_keys=True))


def settings_digest(folder: Folder) -> str:
    files = shareable.small_files(folder)
    return cache.key_of({name: small_checksum(data) for name, data in files.items()})


def weights_digest(folder: Folder) -> str:
    """A digest of every byte of the weights, since a fine-tune may differ in only a few rows."""
    for name in (names := folder.weight_files()):
        folder.read_bytes(name, 64)  # Explains a file that cannot be read.
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        checksums = list(pool.map(checksum_of, map(folder.path_of, names)))
    return cache.key_of(checksums, dict(folder.settings(ADAPTER_CONFIG).values))


def inputs_digest(checkpoint: str | None, adapter: str | None, text: str | None) -> str:
    """A digest of all inputs to the weights: two `weights_digest`s and a calibration text."""
    return cache.key_of(checkpoint, adapter, text)


def difference(theirs: Mapping[str, Json], ours: Mapping[str, str]) -> str | None:
    """Describe what a folder with the origin `theirs` holds; `None` if it is our model."""

    def differs(part: str) -> bool:
        return part in theirs and part in ours and theirs[part] != ours[part]

    if differs("config") or differs("checkpoint"):
        return "a model that was converted from another checkpoint"
    if "checkpoint" in theirs and "checkpoint" in ours:
        return "this model with another adapter or dataset" if differs("weights") else None
    # If the weights cannot be compared, equal settings ensure that no other model's files get in.
    return "a model with another tokenizer, template or settings" if differs("settings") else None
