"""A model's folder together with the plugin that understands it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

import attrs

from modelbay.checkpoint.converted import ConvertedFolder
from modelbay.checkpoint.folder import Folder, refuse_gguf
from modelbay.checkpoint.hub import HubModel, locate
from modelbay.checkpoint.kinds import open_folder
from modelbay.checkpoint.limits import check_sizes
from modelbay.checkpoint.lora import CONFIG as ADAPTER_CONFIG
from modelbay.checkpoint.lora import Adapter
from modelbay.checkpoint.mlc import MlcFolder
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.plugin import MlcImport, ModelConfig, Rule
from modelbay.progress import notice
from modelbay.registry.discovery import installed_plugins
from modelbay.registry.family import Family
from modelbay.registry.probe import load_family

ModelName = str | os.PathLike[str]


@attrs.frozen
class Source:
    name: str
    folder: Folder
    remote: HubModel | None
    model_type: str
    family: Family
    config: ModelConfig
    in_order: bool = False
    """Whether a matrix whose columns are stored in an order of their own must be decoded."""
    imported: MlcImport | None = None
    """The plugin's reading of a folder that MLC-LLM converted."""
    adapter: Adapter | None = None
    untied: bool = False
    """Whether the adapter parts a head from the embedding that it was tied to."""

    @classmethod
    def open(cls, model: ModelName, plugin: str | None = None) -> Self:
        """From the hub this fetches the config and nothing else."""
        path, remote = locate(name := os.fspath(model))
        folder, imported = open_folder(path), None
        if isinstance(folder, MlcFolder):
            model_type = folder.chat_config.text("model_type")
            family = load_family(model_type, plugin)
            imported = _import_mlc(name, folder, family, model_type)
        else:
            _require_config(name, folder)
            folder.settings("config.json").require("is_causal", True)  # Off in some embedders.
            model_type = folder.settings("config.json").text("model_type")
            family = load_family(model_type, plugin or _converter(folder, model_type))
        check_sizes(config := family.parse_config(folder.settings("config.json"), folder))
        return cls(name, folder, remote, model_type, family, config, imported=imported)

    def fetched(self, *, weights: bool) -> Self:
        """With the tokenizer's files and perhaps the weights, which the config may depend on."""
        if self.remote is None:
            return self
        self.remote.fetch_small_files()
        if weights:
            self.remote.fetch_weights(open_folder(self.folder.path))
        return self._reopened(self.folder.settings("config.json").values)

    def with_adapter(self, adapter: str) -> Self:
        """With a LoRA adapter, from a folder or the hub, merged into the weights."""
        if self.folder.is_converted or self.imported or self.adapter:
            raise CheckpointError(
                f"{self.name} is already converted, and an adapter names the tensors of the "
                "original. Merge it into the original checkpoint."
            )
        path, remote = locate(adapter)
        opened = Adapter(path)
        opened.check()
        if remote is not None:
            remote.fetch_weights(opened)
        source = attrs.evolve(self, adapter=opened)
        if not opened.changes_embedding_or_head(self.rules()):
            return source
        settings, untie = self.folder.settings("config.json"), {"tie_word_embeddings": False}
        inner = settings.section("text_config").values
        nested = {"text_config": {**inner, **untie}} if inner else {}
        parted = source._reopened({**settings.values, **untie, **nested})
        return source if parted.config == self.config else attrs.evolve(parted, untied=True)

    def tensors(self) -> Mapping[str, StoredTensor]:
        tensors = self.folder.tensors()
        return self.adapter.merged(tensors, self.rules(), self.untied) if self.adapter else tensors

    def rules(self) -> Sequence[Rule]:
        """What turns `tensors` into the model's parameters."""
        if self.folder.is_converted:
            return ()
        first = self.imported.rules if self.imported else ()
        return [*first, *self.family.parameter_map(self.config)]

    def weights_stamp(self) -> object:
        """Changes whenever the parameters' values may have."""
        folder = self.folder
        stamp: list[Any] = [str(folder.path.resolve()), folder.weights_stamp(), self.rules()]
        if adapter := self.adapter:
            settings = adapter.settings(ADAPTER_CONFIG).values
            stamp += [str(adapter.path.resolve()), adapter.weights_stamp(), settings]
        return stamp

    def _reopened(self, config: Mapping[str, Any]) -> Self:
        folder = open_folder(self.folder.path)
        folder.replace_config(config, self.folder.settings("config.json").source)
        parsed = self.family.parse_config(folder.settings("config.json"), folder)
        return attrs.evolve(self, folder=folder, config=parsed)


def _converter(folder: Folder, model_type: str) -> str | None:
    """The plugin that converted a folder, so that a later claim on its type changes nothing."""
    if not isinstance(folder, ConvertedFolder):
        return None
    name = folder.manifest.section("plugin").text("name")
    installed = any(p.name == name and model_type in p.modules for p in installed_plugins())
    return name if installed else None


def _require_config(name: str, folder: Folder) -> None:
    if folder.has_file("config.json"):
        return
    refuse_gguf(folder.file_names())
    if folder.has_file(ADAPTER_CONFIG):
        raise CheckpointError(
            f"{name} is an adapter, not a model. Merge it into the model that it was trained on:\n"
            f"  modelbay convert MODEL --lora-adapter {name} -o FOLDER"
        )
    raise CheckpointError(f"{name} has no config.json. Give a checkpoint in transformers' format.")


def _import_mlc(name: str, folder: MlcFolder, family: Family, model_type: str) -> MlcImport:
    settings = folder.model_config()
    if (imported := family.import_mlc(settings, folder)) is None:
        raise CheckpointError(
            f"{name} was converted by MLC-LLM, and the plugin {family.plugin.name} does not read "
            "such folders. Give the original checkpoint."
        )
    folder.replace_config({**imported.config, "model_type": model_type}, settings.source)
    for warning in imported.warnings:
        notice(f"Warning: {warning}")
    return imported
