"""A GGUF file, or the parts of a split one, behind the interface of `Folder`."""

import collections
import functools
import json
import math
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Self

import gguf

from modelbay.checkpoint.files import parse_object
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.gguf import config, names
from modelbay.checkpoint.gguf.header import read_header
from modelbay.checkpoint.gguf.tensors import (
    ROUNDED_TO,
    format_of,
    named_tensors,
    runs_natively,
    split_experts,
)
from modelbay.checkpoint.gguf.tokenizer import GgufVocabulary
from modelbay.checkpoint.mapping import apply_rules
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.plugin import GgufImport, Settings
from modelbay.progress import notice
from modelbay.quantization.layout import Layout
from modelbay.quantization.schemes import SCHEMES, Scheme
from modelbay.registry.discovery import gguf_model_type
from modelbay.registry.family import Family

_NAME = "general.name"
_FLOAT_SCHEMES = {"F16": "q0f16", "BF16": "q0bf16"}
_POOLING_MODES = {1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}
_NOT_MODELS = {
    "mmproj": "a picture tower. Give the model's own GGUF file",
    "adapter": "a LoRA adapter. Use the adapter in PEFT's form, with --lora-modules",
    "imatrix": "an importance matrix. Give the model's own GGUF file",
}


class GgufFolder(Folder):
    """A GGUF model. Its `path` is the first file, and other files beside it are ignored."""

    takes_adapter = False
    _imported = GgufImport()

    def __init__(self, file: Path) -> None:
        self._parts = names.parts_of(file.name)
        super().__init__(file.with_name(self._parts[0]))
        self._beside = Folder(file.parent)
        first = read_header(self.path)
        self._keys, self._infos = Settings(first.keys, str(self.path)), list(first.tensors)
        if (count := self._keys.number("split.count", 1) or 1) != len(self._parts):
            raise CheckpointError(
                f"{self.path} is one of {count:g} parts, but its name does not say so. Give the "
                f"parts back their names, which end like -00001-of-{count:05g}.gguf."
            )
        for name in self._parts[1:]:
            self._infos += read_header(file.with_name(name)).tensors
        if len({each.name for each in self._infos}) < len(self._infos):
            raise CheckpointError(f"The parts of {self.path} overlap. Download them again.")
        self._generated: dict[str, Callable[[], bytes]] = {}
        """Makers of the files that are generated from the metadata, such as tokenizer.json."""

    # Files

    def owner_of(self, name: str) -> Folder:
        return self._beside if name in self._parts else self

    def has_file(self, name: str) -> bool:
        return name in self._generated or name in self._parts

    def file_names(self) -> list[str]:
        return sorted([*self._generated, *self._parts])

    def read_bytes(self, name: str, count: int | None = None) -> bytes:
        if name in self._generated:
            return self._generated[name]()[:count]
        return self.owner_of(name).read_bytes(name, count) if name in self._parts else b""

    def settings(self, name: str) -> Settings:
        if name not in self._settings and name in self._generated:
            source = f"{self.path} (as {name})"
            values = parse_object(self.read_text(name), source)
            self._settings[name] = Settings(values, source)
        return self._settings.get(name, Settings({}, name))

    # The architecture

    def model_type(self) -> str:
        architecture = self._keys.text("general.architecture", "")
        kind = "mmproj" if architecture == "clip" else self._keys.text("general.type", "model")
        if kind in _NOT_MODELS:
            raise CheckpointError(f"{self.path} is {_NOT_MODELS[kind]}.")
        present = {key for key, value in self._model_keys.values.items() if value}
        return gguf_model_type(architecture, present)

    def read_by(self, family: Family, original: Folder | None = None) -> Self:
        super().read_by(family, original)
        own, tensors = self._model_keys, self._named
        usual = config.common_config(own, tensors) | {"model_type": self.model_type()}
        given = Settings({**own.values, **usual, _NAME: self._keys.text(_NAME, "")}, own.source)
        if (imported := family.import_gguf(given, self)) is None:
            raise CheckpointError(
                f"The plugin {family.plugin.name} does not read GGUF files. Give the original "
                "checkpoint."
            )
        for key in config.unread(own):
            if key not in imported.keys:
                reason = f"the plugin {family.plugin.name} does not know what that changes"
                raise own.error(key, f"{reason}. Upgrade it, or use the original checkpoint")
        renamed = {to: own.values[key] for key, to in imported.keys.items() if to and key in own}
        values = usual | renamed | dict(imported.config)
        folder = self.with_config(values, f"{self.path} (as config.json)")
        folder._imported = imported
        files = GgufVocabulary(self._keys, imported).files() | self._pooling()
        files["config.json"] = lambda: json.dumps(values).encode()
        folder._generated = {name: functools.cache(make) for name, make in files.items()}
        return folder

    def check_complete(self) -> None:
        """Refuse nothing, but warn of requantized tensors and of an unused vision tower."""
        if others := sorted({each.kind.name for each in self._infos if not runs_natively(each)}):
            notice(
                f"modelbay has no kernels for {', '.join(others)}. Those tensors are decoded and "
                f"rounded again to {ROUNDED_TO.bits} bits, which takes more memory than the file."
            )
        if towers := names.towers_among(self._beside.file_names()):
            names.mention_unused(towers[0])

    # Weights

    def stored_scheme(self) -> Scheme:
        """The scheme, under llama.cpp's name for the file type. Each matrix has its own format."""
        sizes = collections.Counter[str]()
        for each in self._infos:
            sizes[each.kind.name] += math.prod(each.shape)
        formats = {each.kind.name: format_of(each) for each in self._infos}
        coded = [kind for kind, _ in sizes.most_common() if formats[kind]]
        if not coded:
            return SCHEMES[next((s for k, s in _FLOAT_SCHEMES.items() if k in sizes), "q0f32")]
        stated = {kind.value: kind.name for kind in gguf.LlamaFileType}
        name = stated.get(int(self._keys.number("general.file_type", -1)), "")
        name = name.removeprefix("MOSTLY_") if "Q" in name else coded[0]
        usual = formats[coded[0]] or ROUNDED_TO
        return Scheme(name, Layout(usual, usual))

    def keeps_quantization(self, asked: str | None) -> bool:
        return asked is None or asked.lower() == self.stored_scheme().name.lower()

    def weights_entry(self, present: Collection[str]) -> str:
        return self._parts[0]

    def weight_files(self) -> list[str]:
        return list(self._parts)

    def weights_are_here(self) -> bool:
        return True

    def tensors(self) -> dict[str, StoredTensor]:
        weights = {name: t for name, t in self._named.items() if name not in config.ROPE_TENSORS}
        return split_experts(apply_rules(weights, self._imported.rules), self._infos)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        return self.tensors()

    def weights_stamp(self) -> list[object]:
        files = [os.stat(self.path_of(name)) for name in self._parts]
        marks = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files]
        return [str(self.path.resolve()), marks, self._imported.rules]

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    @functools.cached_property
    def _model_keys(self) -> Settings:
        """The architecture's keys, without its prefix."""
        prefix = f"{self._keys.text('general.architecture')}."
        own = {
            k.removeprefix(prefix): v for k, v in self._keys.values.items() if k.startswith(prefix)
        }
        return Settings(own, self._keys.source)

    @functools.cached_property
    def _named(self) -> dict[str, StoredTensor]:
        return named_tensors(self._infos, config.layers_of(self._model_keys))

    def _pooling(self) -> dict[str, Callable[[], bytes]]:
        """An embedding model's pooling mode, as the file that sentence-transformers would write."""
        if not (kind := self._model_keys.number(config.POOLING, 0)):
            return {}
        if kind not in _POOLING_MODES:
            raise self._model_keys.error(config.POOLING, "rerankers are not supported")
        mode = {f"pooling_mode_{name}": number == kind for number, name in _POOLING_MODES.items()}
        return {"1_Pooling/config.json": lambda: json.dumps(mode).encode()}
