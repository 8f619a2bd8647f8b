"""A model's folder together with the plugin that understands it."""

import os
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from modelbay.checkpoint.adapted import adapted
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.hub.model import HubModel
from modelbay.checkpoint.kinds import locate, open_adapter, open_folder, open_original
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.checkpoint.tied import stores_untied_head, untied
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.plugin import ModelConfig, Rule
from modelbay.registry.family import Family
from modelbay.registry.probe import load_family

ModelName = str | os.PathLike[str]


@attrs.frozen
class Source:
    """An opened model: its folder, its family's plugin and its parsed config."""

    name: str
    folder: Folder
    remote: HubModel | None
    model_type: str
    family: Family
    config: ModelConfig
    in_order: bool = False
    """Whether matrices with permuted columns must be decoded, as tensor parallelism needs."""
    parameters: Sequence[ParameterInfo] = ()
    """The parameters from a precompiled library, if any, so that no compiler is needed."""

    @classmethod
    def open(
        cls,
        model: ModelName,
        plugin: str | None = None,
        original_config: ModelName | None = None,
        *,
        tokenizer_only: bool = False,
        update: bool = False,
    ) -> Self:
        """Open a folder, a GGUF file or a hub id.

        From the hub this fetches only the config, but a GGUF file whole. With `tokenizer_only`, the
        config may lack settings that the model's results depend on. With `update`, a model from the
        hub is taken at its newest commit.
        """
        path, remote = locate(name := os.fspath(model), update=update)
        folder = open_folder(path)
        folder.is_private = remote.is_private if remote else None
        family = load_family(folder.model_type(), plugin or folder.plugin_name(), name)
        original = None if original_config is None else open_original(os.fspath(original_config))
        folder = folder.read_by(family, original)
        if not tokenizer_only:
            folder.check_complete()
        model_type = folder.settings("config.json").text("model_type")
        return cls(name, folder, remote, model_type, family, folder.parse_config(family))

    def fetched(self, *, weights: bool) -> Self:
        """Download the tokenizer's files and perhaps the weights, and parse the config again."""
        source = self
        if self.remote is not None:
            self.remote.fetch_small_files()
            if weights:
                self.remote.fetch_weights(self.folder)
            source = self._with_folder(self.folder)
        return source.with_tying_from_weights() if weights else source

    def with_tying_from_weights(self) -> Self:
        """The source with its head untied, if the weights are here and hold a separate one."""
        if not self.folder.weights_are_here():
            return self
        differs = stores_untied_head(self.folder, self.family, self.config)
        return self._with_folder(untied(self.folder)) if differs else self

    def with_adapter(self, adapter: str) -> Self:
        """The source with a LoRA adapter, from a folder or the hub, merged into the weights."""
        if not self.folder.takes_adapter:
            raise CheckpointError(
                f"{self.name} is already converted, and an adapter names the tensors of the "
                "original. Merge it into the original checkpoint."
            )
        opened, base = open_adapter(adapter), self.fetched(weights=True)
        return base._with_folder(adapted(base.folder, opened, base.family, base.config))

    @property
    def is_bare(self) -> bool:
        """Whether the checkpoint says that it was saved without a head, as embedding models are."""
        match self.folder.settings("config.json").values.get("architectures"):
            case [str(name)] if name.endswith("Model") and not name.endswith("HeadModel"):
                return True
        return self.folder.has_file("1_Pooling/config.json")

    def tensors(self) -> Mapping[str, StoredTensor]:
        return self.folder.tensors()

    def rules(self) -> Sequence[Rule]:
        """The rules that turn `tensors` into the model's parameters."""
        return self.folder.rules(self.family, self.config)

    def weights_stamp(self) -> object:
        """A part of cache keys, which changes whenever the parameters' values may have changed."""
        return [self.folder.weights_stamp(), self.rules()]

    def _with_folder(self, folder: Folder) -> Self:
        return attrs.evolve(self, folder=folder, config=folder.parse_config(self.family))
