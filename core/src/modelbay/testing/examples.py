"""A plugin's tiny example configs, and the checkpoints that are made from them."""

import json
import shutil
from pathlib import Path
from typing import Literal

import attrs

from modelbay import cache
from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError, RequestError
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.testing import reference, seeded
from modelbay.testing.subject import PluginUnderTest

TENSORS = "tensors.json"
PUBLISHED = "published.json"
"""The keys of `config.json` that have other values in a real model."""
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_MAKERS = tuple(Path(__file__).with_name(n) for n in ("examples.py", "reference.py", "seeded.py"))

Origin = Literal["tensors.json", "transformers", "the model"]


@attrs.frozen
class Example:
    """A folder in a plugin's `examples`, with a tiny `config.json`."""

    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model_type(self) -> str:
        return Folder(self.folder).settings("config.json").text("model_type")

    @property
    def has_published_size(self) -> bool:
        return (self.folder / PUBLISHED).is_file()

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)


@attrs.frozen
class SeededCheckpoint:
    """An example that was completed with reproducible random weights and a tokenizer."""

    folder: Path
    origin: Origin
    """Where the tensors' names and shapes came from."""


def examples_of(subject: PluginUnderTest, only: str | None = None) -> list[Example]:
    found = [
        Example(config.parent)
        for package in subject.packages.values()
        for config in sorted(package.glob("examples/*/config.json"))
    ]
    chosen = [example for example in found if only in (None, example.name)]
    if only is not None and not chosen:
        names = ", ".join(example.name for example in found) or "none"
        raise RequestError(f"{subject.info} has no example {only!r} (its examples: {names}).")
    return chosen


def seeded_checkpoint(example: Example, source: Source) -> SeededCheckpoint:
    """Build an example's checkpoint in the cache. `source` is the example without weights."""
    origin: Origin = "transformers"
    shapes: seeded.Shapes | None = None
    if (example.folder / TENSORS).is_file():
        origin, shapes = "tensors.json", _listed_shapes(source)
    elif reference.obstacle(source.folder):
        origin, shapes = "the model", {p.names[0]: tuple(p.shape) for p in list_parameters(source)}

    def make(out: Path) -> None:
        for file in example.folder.iterdir():
            if file.is_file() and file.name != PUBLISHED:
                shutil.copyfile(file, out / file.name)
        seeded.write_weights(out, shapes or reference.tensor_shapes(source.folder), source.config)
        if not example.has_tokenizer:
            seeded.write_tokenizer(out, Folder(example.folder))

    digest = cache.code_digest(example.folder, *_MAKERS)
    key = cache.key_of(digest, shapes, source.config.hidden_size, reference.versions())
    return SeededCheckpoint(cache.entry("examples", key, make), origin)


def _listed_shapes(source: Source) -> seeded.Shapes:
    shapes = {}
    for name, shape in source.folder.settings(TENSORS).values.items():
        if not isinstance(shape, list) or not all(type(n) is int and n > 0 for n in shape):
            raise CheckpointError(
                f'{TENSORS} has "{name}": {json.dumps(shape)}. Give a shape, such as [320, 64].'
            )
        for layer in range(source.config.layers):
            shapes[name.replace("{n}", str(layer))] = tuple(shape)
    if not shapes:
        raise CheckpointError(f"{TENSORS} is empty. List each tensor's name and shape in it.")
    return shapes
