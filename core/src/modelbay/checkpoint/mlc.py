"""A folder that MLC-LLM converted. It has no config.json; the family's plugin supplies one."""

from collections.abc import Collection, Mapping
from typing import Any

from modelbay.checkpoint.converted import CHAT_CONFIG
from modelbay.checkpoint.files import inside
from modelbay.checkpoint.folder import Folder
from modelbay.checkpoint.mlc_cache import join_mlc, open_record, records, shape_of
from modelbay.checkpoint.quantized.declared import AWQ, unsupported
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError
from modelbay.plugin import Settings
from modelbay.quantization.schemes import SCHEMES, Scheme

LISTINGS = ("tensor-cache.json", "ndarray-cache.json")
"""The list of the tensors, and its earlier name."""
_READ = (
    *("q0f16", "q0bf16", "q0f32", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1", "q4f16_2"),
    *("q4bf16_0", "q4bf16_1", "q4f32_1", "e4m3_e4m3_f16", "e5m2_e5m2_f16"),
)
_RENAMED = {
    "position_embedding_base": "rope_theta",
    "context_window_size": "max_position_embeddings",
}


def _is_unset(value: object) -> bool:
    return type(value) is int and value in (0, -1)


class MlcFolder(Folder):
    @property
    def chat_config(self) -> Settings:
        if not self.has_file(CHAT_CONFIG):
            raise CheckpointError(
                f"{self.path} has MLC's weights but no {CHAT_CONFIG}. Download that too, or write "
                "it with MLC's gen_config."
            )
        return self.settings(CHAT_CONFIG)

    def model_config(self) -> Settings:
        """With transformers' names for the keys that MLC renames in every family."""
        own = self.chat_config.section("model_config")
        values = {key: value for key, value in own.values.items() if not _is_unset(value)}
        for mlc, usual in _RENAMED.items():
            if mlc in values:
                values.setdefault(usual, values.pop(mlc))
        return Settings(values, own.source)

    def settings(self, name: str) -> Settings:
        if name == "generation_config.json" and not self.has_file(name):
            return Settings(self._generation_config(), CHAT_CONFIG)
        return super().settings(name)

    def stored_scheme(self) -> Scheme:
        name = self.chat_config.text("quantization").removesuffix("_max_calibrate")
        if name == AWQ.name:
            return AWQ.scheme(Settings({}))
        if name not in _READ:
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
        """As they are listed, so that no shard is needed."""
        listed = (record for shard in self._shards() for record in records(shard))
        return {record.text("name"): shape_of(record) for record in listed}

    def weights_stamp(self) -> list[Any]:
        return [*super().weights_stamp(), [shard.values for shard in self._shards()]]

    def _shards(self) -> list[Settings]:
        listing = self.weights_entry(self.file_names())
        return records(self.settings(listing)) if listing else []

    def _generation_config(self) -> dict[str, Any]:
        config = self.chat_config
        keys = ("temperature", "top_p", "repetition_penalty")
        many = isinstance(config.values.get("eos_token_id"), list) or "eos_token_id" not in config
        stops = [*config.numbers("eos_token_id", ())] if many else [config.number("eos_token_id")]
        values: dict[str, Any] = {key: config.number(key) for key in keys if key in config}
        # MLC writes 1 for both if the checkpoint gave neither, and it has no top-k.
        if (values.get("temperature", 1), values.get("top_p", 1)) != (1, 1):
            values |= {"do_sample": True, "top_k": 0}
        return values | {"eos_token_id": sorted(set(map(int, stops)))}
