"""A checkpoint's files."""

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from modelbay.checkpoint import limits
from modelbay.checkpoint.files import decode_text, inside, parse_object, read_start, read_whole
from modelbay.checkpoint.pickled import open_pickled
from modelbay.checkpoint.quantized.declared import quantizer_settings, read_declared, unsupported
from modelbay.checkpoint.quantized.joined import join_quantized
from modelbay.checkpoint.tensors import StoredTensor, open_safetensors
from modelbay.errors import CheckpointError
from modelbay.plugin import Settings
from modelbay.quantization.schemes import Scheme

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Each may be split into shards, which `<name>.index.json` lists."""
SMALL_FILES = {
    "1_Pooling/config.json",
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
}
"""All that a model may have beside its weights: the tokenizer, the template and the settings."""


def refuse_gguf(names: Collection[str]) -> None:
    """For when nothing else is there to read."""
    if any(name.lower().endswith(".gguf") for name in names):
        raise unsupported("GGUF")


class Folder:
    """Implements `modelbay.plugin.Checkpoint`."""

    is_converted = False
    """Whether modelbay wrote it, with the tensors under the parameters' own names."""
    weight_names: tuple[str, ...] = WEIGHT_FILES

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: dict[str, Settings] = {}

    def has_file(self, name: str) -> bool:
        """A link that leads nowhere counts, so that reading it says what is wrong."""
        return os.path.lexists(self.path / name) and not os.path.isdir(self.path / name)

    def file_names(self) -> list[str]:
        try:
            return [name for name in sorted(os.listdir(self.path)) if self.has_file(name)]
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error

    def read_bytes(self, name: str, count: int | None = None) -> bytes:
        file = self.path / name
        return read_whole(file) if count is None else read_start(file, count)

    def read_text(self, name: str) -> str:
        return decode_text(self.read_bytes(name), self.path / name)

    def settings(self, name: str) -> Settings:
        if name not in self._settings:
            file, values = self.path / name, {}
            if self.has_file(name):
                values = parse_object(decode_text(read_whole(file, limits.JSON_BYTES), file), file)
            self._settings[name] = Settings(values, name)
        return self._settings[name]

    def replace_config(self, values: Mapping[str, Any], source: str) -> None:
        """From now on these stand for config.json. `source` is where errors say that they are."""
        self._settings["config.json"] = Settings(values, source)

    def stored_scheme(self) -> Scheme | None:
        """The quantization that the weights already have, judged without reading them."""
        declared = read_declared(self)
        return declared.scheme(self.settings("config.json")) if declared else None

    def keeps_quantization(self, asked: str | None) -> bool:
        """Whether `-q asked` means the weights as they are."""
        stored = self.stored_scheme()
        return stored is not None and asked in (None, stored.name)

    def weights_entry(self, present: Collection[str]) -> str | None:
        """Which of these files holds the tensors or, if it is JSON, lists those that do."""
        usual = [name + end for name in self.weight_names for end in ("", ".index.json")]
        if found := next((name for name in usual if name in present), None):
            return found
        if not (quantizer := quantizer_settings(self)).values:
            return None
        # Quantizers name the file after their settings, or as they are told.
        for ending in (".safetensors.index.json", ".safetensors", ".pt", ".bin"):
            files = [name for name in present if name.endswith(ending) and "/" not in name]
            if (told := quantizer.text("model_file_base_name", "") + ending) in files:
                return told
            if len(files) == 1 and files != ["training_args.bin"]:
                return files[0]
        return None

    def weight_files(self) -> list[str]:
        """The files that hold the tensors, present or not; none if nothing names any."""
        if (entry := self.weights_entry(self.file_names())) is None:
            return []
        return self.shards(entry) if entry.endswith(".json") else [entry]

    def shards(self, index: str) -> list[str]:
        names = self.settings(index).section("weight_map").values.values()
        shards = sorted({inside(name, index) for name in names})
        if len(shards) > limits.SHARDS:
            raise limits.exceeded(index, limits.SHARDS, "shards")
        return shards

    def tensors(self) -> dict[str, StoredTensor]:
        """A quantized matrix is one tensor here, under the name that it would have as floats."""
        declared = read_declared(self)
        return join_quantized(self.stored_tensors(), declared)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        files = self.weight_files()
        if not files:
            refuse_gguf(self.file_names())
            raise CheckpointError(
                f"{self.path} has no weights: expected {' or '.join(self.weight_names)}, or shards "
                "with an index. Download the checkpoint in that form."
            )
        found: dict[str, StoredTensor] = {}
        for name in files:
            self.read_bytes(name, 64)
            tensors = (open_pickled if name.endswith((".bin", ".pt")) else open_safetensors)(
                self.path / name
            )
            if twice := found.keys() & tensors.keys():
                raise CheckpointError(
                    f"{name} holds {min(twice)}, and so does another shard. The shards are from "
                    "different checkpoints: download them again."
                )
            for tensor in tensors.values():
                limits.check_tensor(tensor.name, tensor.shape, name)
            found |= tensors
            if len(found) > limits.TENSORS:
                raise limits.exceeded(self.path, limits.TENSORS, "tensors")
        return found

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        files = self.weight_files()
        if not files or not all(os.path.isfile(self.path / name) for name in files):
            return {}
        tensors = self.stored_tensors()
        with contextlib.suppress(CheckpointError):  # A form that cannot run can be inspected.
            tensors = join_quantized(tensors, read_declared(self))
        return {name: tensor.shape for name, tensor in tensors.items()}

    def weights_stamp(self) -> list[Any]:
        """Changes whenever the weights may have."""
        stamp: list[Any] = [dict(quantizer_settings(self).values)]
        for name in self.weight_files():
            self.read_bytes(name, 64)
            status = (self.path / name).stat()
            stamp.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return stamp
