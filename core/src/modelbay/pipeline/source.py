"""A model's folder together with the plugin that understands it."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.hub import HubModel, locate
from modelbay.checkpoint.kinds import open_folder
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.plugin import ModelConfig, Rule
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

    @classmethod
    def open(cls, model: ModelName, plugin: str | None = None) -> Self:
        """From the hub this fetches the config and nothing else."""
        path, remote = locate(os.fspath(model))
        folder = open_folder(path)
        if not folder.has_file("config.json"):
            raise CheckpointError(
                f"{model} has no config.json. Give a checkpoint in transformers' format."
            )
        settings = folder.settings("config.json")
        settings.require("is_causal", True)  # Some embedding models switch it off.
        model_type = settings.text("model_type")
        family = load_family(model_type, plugin)
        config = family.parse_config(settings, folder)
        return cls(os.fspath(model), folder, remote, model_type, family, config)

    def fetched(self, *, weights: bool) -> Self:
        """With the tokenizer's files and perhaps the weights, which the config may depend on."""
        if self.remote is None:
            return self
        self.remote.fetch_small_files()
        if weights:
            self.remote.fetch_weights()
        folder = open_folder(self.folder.path)
        config = self.family.parse_config(folder.settings("config.json"), folder)
        return attrs.evolve(self, folder=folder, config=config)

    def tensors(self) -> Mapping[str, StoredTensor]:
        return self.folder.tensors()

    def rules(self) -> Sequence[Rule]:
        """What turns `tensors` into the model's parameters."""
        return () if self.folder.is_converted else self.family.parameter_map(self.config)

    def weights_stamp(self) -> object:
        """Changes whenever the parameters' values may have."""
        return str(self.folder.path.resolve()), self.folder.weights_stamp(), self.rules()
