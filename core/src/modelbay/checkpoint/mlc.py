"""A folder that MLC-LLM converted.

MLC keeps only part of config.json. The family's plugin puts that part back into its own terms and
names what is missing; the original checkpoint's config then has to supply it.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Self

from modelbay.checkpoint.files import inside
from modelbay.checkpoint.folder import CHAT_CONFIG, Folder
from modelbay.checkpoint.mlc_cache import join_mlc, open_record, records, shape_of
from modelbay.checkpoint.mlc_original import check_original
from modelbay.checkpoint.quantized.declared import AWQ, unsupported
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.json_types import JsonObject
from modelbay.plugin import MlcImport, ModelConfig, Rule, Settings
from modelbay.quantization.schemes import SCHEMES, Scheme
from modelbay.registry.family import Family

LISTINGS = ("tensor-cache.json", "ndarray-cache.json")
"""The index of MLC's tensors, under its current and its earlier name."""
_SUPPORTED = (
    *("q0f16", "q0bf16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f16_2"),
    *("q4bf16_0", "q4bf16_1", "q4f32_1", "e4m3_e4m3_f16", "e5m2_e5m2_f16"),
)
"""The quantizations of MLC's that modelbay reads, apart from AWQ."""
_RENAMED = {
    "position_embedding_base": "rope_theta",
    "context_window_size": "max_position_embeddings",
}
_GENERATION = "generation_config.json"
_FROM_THE_ORIGINAL = ("preprocessor_config.json", "processor_config.json")
_DEFAULT_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "repetition_penalty": 1.0}
"""What MLC's `gen_config` writes where the checkpoint says nothing."""


def _is_unset(value: object) -> bool:
    """MLC writes 0 or -1 for a setting that has no value."""
    return type(value) is int and value in (0, -1)


class MlcFolder(Folder):
    takes_adapter = False
    _imported = MlcImport(config={})
    _original: Folder | None = None

    @property
    def chat_config(self) -> Settings:
        if not self.has_file(CHAT_CONFIG):
            raise CheckpointError(
                f"{self.path} has MLC's weights but no {CHAT_CONFIG}. Download that too, or write "
                "it with MLC's gen_config."
            )
        return self.settings(CHAT_CONFIG)

    def owner_of(self, name: str) -> Folder:
        if name in _FROM_THE_ORIGINAL and self._original and self._original.has_file(name):
            return self if os.path.lexists(self.path / name) else self._original
        return self

    def model_type(self) -> str:
        return self.chat_config.text("model_type")

    def read_by(self, family: Family, original: Folder | None = None) -> Self:
        recorded = self._model_config()
        if (imported := family.import_mlc(recorded, self)) is None:
            raise CheckpointError(
                f"{self.path} was converted by MLC-LLM, and the plugin {family.plugin.name} does "
                "not read such folders. Give the original checkpoint."
            )
        values = {**imported.config, "model_type": self.model_type()}
        folder = self.with_config(values, recorded.source)
        folder._imported = imported
        if original is None and self.has_file("config.json"):
            original = Folder(self.path)
        if original is None:
            return folder
        restored = folder.with_config(_unquantized(original), "the original config.json")
        restored._original = original
        check_original(restored, folder, recorded, family)
        return restored

    def check_complete(self) -> None:
        if self._original is None and (missing := self._imported.missing):
            raise CheckpointError(
                f"MLC-LLM did not record {' or '.join(missing)} in {self.path}, and the model's "
                "answers depend on that. Name the checkpoint that it was converted from:\n"
                "  --original-config ORG/NAME    (or its folder, or its config.json)\n"
                "In Python that is original_config=. A config.json copied into the folder does too."
            )

    def rules(self, family: Family, config: ModelConfig) -> Sequence[Rule]:
        return [*self._imported.rules, *super().rules(family, config)]

    def _model_config(self) -> Settings:
        """MLC's `model_config`, with transformers' names for the keys that MLC always renames."""
        own = self.chat_config.section("model_config")
        values = {key: value for key, value in own.values.items() if not _is_unset(value)}
        for mlc, usual in _RENAMED.items():
            if mlc in values:
                values.setdefault(usual, values.pop(mlc))
        return Settings(values | {"model_type": self.model_type()}, own.source)

    def settings(self, name: str) -> Settings:
        if name == _GENERATION and not self.has_file(name):
            return Settings(self._generation_config(), CHAT_CONFIG)
        return super().settings(name)

    def stored_scheme(self) -> Scheme:
        name = self.chat_config.text("quantization").removesuffix("_max_calibrate")
        if name == AWQ.name:
            return AWQ.scheme(Settings({}))
        if name not in _SUPPORTED:
            raise unsupported(f"MLC's {name:.60}")
        return SCHEMES[name]

    def weights_entry(self, present: Collection[str]) -> str | None:
        return next((name for name in LISTINGS if name in present), None)

    def shards(self, index: str) -> list[str]:
        return [inside(shard.text("dataPath"), index) for shard in records(self.settings(index))]

    def tensors(self) -> dict[str, StoredTensor]:
        scheme = self.stored_scheme()
        tensors: dict[str, StoredTensor] = {}
        if not self.weight_files():
            raise CheckpointError(
                f"{self.path} has no weights: expected {LISTINGS[0]} and its shards. Download them."
            )
        for name, shard in zip(self.weight_files(), self._shards(), strict=True):
            self.read_bytes(name, 64)  # Explains a missing file or a pointer to one.
            for record in records(shard):
                tensor = open_record(self.path / name, record)
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise record.error("name", "it lists that tensor twice")
        join_mlc(tensors, scheme.name, scheme.layout.body)
        return tensors

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes in the index, so that no shard needs to be downloaded."""
        listed = (record for shard in self._shards() for record in records(shard))
        return {record.text("name"): shape_of(record) for record in listed}

    def original_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {}

    def weights_stamp(self) -> list[object]:
        return [*super().weights_stamp(), [shard.values for shard in self._shards()]]

    def _shards(self) -> list[Settings]:
        listing = self.weights_entry(self.file_names())
        return records(self.settings(listing)) if listing else []

    def _generation_config(self) -> JsonObject:
        """Rebuild generation_config.json from the chat config and the original's, if given."""
        config = self.chat_config
        many = isinstance(config.values.get("eos_token_id"), list) or "eos_token_id" not in config
        stops = [*config.numbers("eos_token_id", ())] if many else [config.number("eos_token_id")]
        original = self._original.settings(_GENERATION).values if self._original else {}
        own = {
            key: config.number(key)
            for key, default in _DEFAULT_SAMPLING.items()
            if key in config and config.number(key) != original.get(key, default)
        }
        # MLC drops do_sample and always samples. A changed value shows that sampling is intended.
        if own.keys() & {"temperature", "top_p"}:
            own |= {"do_sample": True, "top_k": original.get("top_k", 0)}
        return {**original, **own, "eos_token_id": sorted(set(map(int, stops)))}


def _unquantized(original: Folder) -> JsonObject:
    """The original's config without its quantization keys, since the weights are MLC's."""
    original.model_type()  # Explains a folder that has no config.
    values = original.settings("config.json").values
    return {key: value for key, value in values.items() if not key.startswith("quantization")}
