"""Tied embeddings: detects checkpoints whose LM head differs although the config ties it."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from modelbay import cache
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.mapping import renamed
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.plugin import ModelConfig
from modelbay.registry.family import Family

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
"""The parameters' names in a `LanguageModel`."""
_CHUNK_VALUES = 1 << 22
"""About how many values are compared at once."""

F = TypeVar("F", bound=Folder)


def untied(folder: F) -> F:
    """A copy of the folder whose config sets `tie_word_embeddings` to false."""
    settings, untie = folder.settings("config.json"), {"tie_word_embeddings": False}
    inner = settings.section("text_config").values
    nested = {"text_config": {**inner, **untie}} if inner else {}
    return folder.with_config({**settings.values, **untie, **nested})


def stores_untied_head(folder: Folder, family: Family, config: ModelConfig) -> bool:
    """Whether the config ties the head, but the weights hold one that is not the embedding.

    transformers then uses the stored head. Fine-tunes that trained it often leave the config alone.
    """
    if untied(folder).parse_config(family) == config:
        return False
    rules = folder.rules(family, config)
    tensors = folder.tensors()
    ends = {renamed(name, rules): name for name in tensors}
    if EMBEDDING not in ends or HEAD not in ends:
        return False

    def compare(out: Path) -> None:
        equal = are_equal(tensors[ends[EMBEDDING]], tensors[ends[HEAD]])
        (out / "equal.json").write_text(json.dumps(equal))

    # Many checkpoints store an equal copy, and reading both at every start would take seconds.
    key = cache.key_of("tied", folder.weights_stamp(), rules)
    answer = cache.entry("parameters", key, compare, {"model": str(folder.path)}) / "equal.json"
    return not json.loads(answer.read_bytes())


def check_copies(tensors: Mapping[str, StoredTensor], parameters: Sequence[ParameterInfo]) -> None:
    """Refuse a checkpoint that stores different values under the names of one tied parameter."""
    for parameter in parameters:
        copies = [tensors[name] for name in parameter.names if name in tensors]
        for other in copies[1:]:
            if not are_equal(copies[0], other):
                raise CheckpointError(
                    f"The model ties {other.name} to {copies[0].name}, but the checkpoint holds "
                    'different values for them. Set "tie_word_embeddings" to false in config.json, '
                    "or remove the tensor that is stale."
                )


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.shape != second.shape:
        return False
    rows, step = (
        math.prod(first.shape[:1]),
        math.ceil(_CHUNK_VALUES / max(math.prod(first.shape[1:]), 1)),
    )
    chunks = ((at, min(at + step, rows)) for at in range(0, rows, step))
    pairs = ((first.read(*chunk), second.read(*chunk)) for chunk in chunks)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)
