"""Checks that `--original-config` names the checkpoint that an MLC-LLM folder came from."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError
from modelbay.json_types import Json
from modelbay.plugin import ModelConfig, Settings
from modelbay.registry.family import Family

_SIZES = ("layers", "hidden_size", "heads", "kv_heads", "head_dim", "vocab_size")
_NOT_COMPARED = ("max_position_embeddings", "rope_theta", "use_cache")
"""MLC's flags can override the context length, and it writes 10000 for a missing `rope_theta`."""


class ConfigFile(Folder):
    """A lone config.json under any name. The files beside it are ignored."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent)
        self._file = file

    def path_of(self, name: str) -> Path:
        return self._file if name == "config.json" else super().path_of(name)

    def has_file(self, name: str) -> bool:
        return name == "config.json"


def check_original(restored: Folder, bare: Folder, recorded: Settings, family: Family) -> None:
    """Refuse an original config that contradicts what MLC `recorded`.

    `restored` is the folder with the original's config, and `bare` with only what MLC kept.
    """
    original = restored.settings("config.json")
    differences = list(_different_values(recorded.values, original.values))
    if (theirs := original.text("model_type")) not in family.plugin.modules:
        differences = [("model_type", theirs, bare.model_type())]
    if not differences:
        differences += _different_sizes(bare.parse_config(family), restored.parse_config(family))
    if differences:
        listed = "; ".join(
            f"its {key} is {json.dumps(theirs):.40}, but the folder's is {json.dumps(ours):.40}"
            for key, theirs, ours in differences[:3]
        )
        raise CheckpointError(
            f"The original config is not that of {bare.path}: {listed}. Give --original-config "
            "the checkpoint that the folder was converted from."
        )


def _different_values(
    recorded: Mapping[str, Json], original: Mapping[str, Json]
) -> Iterator[tuple[str, object, object]]:
    """Yield (key, original, recorded) for the numbers, flags and lists that differ.

    Strings are skipped because MLC respells them, and token ids because they do not affect results.
    """
    for key, ours in recorded.items():
        theirs = original.get(key)
        if theirs is None or key in _NOT_COMPARED or key.endswith("_token_id"):
            continue
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _different_values(ours, theirs)
        elif isinstance(ours, int | float | list) and ours != theirs:
            yield key, theirs, ours


def _different_sizes(
    bare: ModelConfig, restored: ModelConfig
) -> Iterator[tuple[str, object, object]]:
    """Compare the parsed configs, since the two files may spell or default a key differently."""
    for name in _SIZES:
        if getattr(bare, name) != getattr(restored, name):
            yield name, getattr(restored, name), getattr(bare, name)
    if bare.rope and restored.rope:
        if bare.rope.theta not in (10000, restored.rope.theta):
            yield "rope_theta", restored.rope.theta, bare.rope.theta
        if bare.rope.scaling not in ("default", restored.rope.scaling):
            yield "rope_type", restored.rope.scaling, bare.rope.scaling
