"""A checkpoint together with the plugin that understands it."""

import os
from typing import Self

import attrs

from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.hub import HubModel, locate
from modelbay.errors import CheckpointError
from modelbay.plugin import ModelConfig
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

    @classmethod
    def open(cls, model: ModelName, plugin: str | None = None) -> Self:
        """From the hub this fetches `config.json` and nothing else."""
        path, remote = locate(os.fspath(model))
        folder = Folder(path)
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
        folder = Folder(self.folder.path)
        config = self.family.parse_config(folder.settings("config.json"), folder)
        return attrs.evolve(self, folder=folder, config=config)

    def refuse_quantized(self) -> None:
        settings = self.folder.settings("config.json")
        if (declared := settings.section("quantization_config")).values:
            raise CheckpointError(
                f"{self.name} is already quantized ({declared.text('quant_method', 'unnamed')}). "
                "Use the original float16 or bfloat16 checkpoint; modelbay quantizes it itself."
            )
