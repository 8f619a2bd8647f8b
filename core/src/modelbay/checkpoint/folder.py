"""A checkpoint's files."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from modelbay.checkpoint.pickled import open_pickled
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


def decode_text(data: bytes, source: object) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with or without a mark, with any line ends."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{source} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from error


class Folder:
    """Implements `modelbay.plugin.Checkpoint`."""

    is_converted = False
    """Whether modelbay wrote it, with the tensors under the parameters' own names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: dict[str, Settings] = {}

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read_bytes(self, name: str, limit: int = -1) -> bytes:
        file = self.path / name
        try:
            with file.open("rb") as opened:
                data = opened.read(limit)
        except FileNotFoundError as error:
            raise CheckpointError(f"{file} is missing. Download it again.") from error
        except OSError as error:
            raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error
        if data.startswith(b"version https://git-lfs"):
            raise CheckpointError(
                f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` there."
            )
        return data

    def read_text(self, name: str) -> str:
        return decode_text(self.read_bytes(name), self.path / name)

    def settings(self, name: str) -> Settings:
        if name not in self._settings:
            try:
                values = json.loads(self.read_text(name)) if self.has_file(name) else {}
            except (ValueError, RecursionError) as error:
                raise CheckpointError(
                    f"{self.path / name} is not valid JSON ({error}). "
                    "If it was cut off, download it again."
                ) from error
            if not isinstance(values, dict):
                raise CheckpointError(f"{self.path / name} must hold a JSON object.")
            self._settings[name] = Settings(values, name)
        return self._settings[name]

    def stored_scheme(self) -> Scheme | None:
        """The quantization that the weights already have, judged without reading them."""
        if (declared := self.settings("config.json").section("quantization_config")).values:
            raise CheckpointError(
                f"{self.path} is already quantized ({declared.text('quant_method', 'unnamed')}). "
                "Use the original float16 or bfloat16 checkpoint; modelbay quantizes it itself."
            )
        return None

    def keeps_quantization(self, asked: str | None) -> bool:
        """Whether `-q asked` means the weights as they are."""
        stored = self.stored_scheme()
        return stored is not None and asked in (None, stored.name)

    def weight_files(self) -> list[str]:
        """The files that hold the tensors, present or not; none if nothing names any."""
        for name in WEIGHT_FILES:
            if self.has_file(name):
                return [name]
            if self.has_file(f"{name}.index.json"):
                return self.shards(f"{name}.index.json")
        return []

    def shards(self, index: str) -> list[str]:
        names = list(self.settings(index).section("weight_map").values.values())
        for name in names:
            parts = PurePosixPath(name).parts if isinstance(name, str) else ()
            if not parts or parts[0] == "/" or ".." in parts or "\\" in name or "\0" in name:
                raise CheckpointError(f"{index} names {name!r}, which is no file in its folder.")
        return sorted(set(names))

    def tensors(self) -> dict[str, StoredTensor]:
        files = self.weight_files()
        if not files:
            raise CheckpointError(
                f"{self.path} has no weights: expected {' or '.join(WEIGHT_FILES)}, or shards "
                "with an index. Download the checkpoint in that form."
            )
        found: dict[str, StoredTensor] = {}
        for name in files:
            self.read_bytes(name, 64)
            tensors = (open_pickled if name.endswith(".bin") else open_safetensors)(
                self.path / name
            )
            if twice := found.keys() & tensors.keys():
                raise CheckpointError(
                    f"{name} holds {min(twice)}, and so does another shard. The shards are from "
                    "different checkpoints: download them again."
                )
            found |= tensors
        return found

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        files = self.weight_files()
        if not files or not all(map(self.has_file, files)):
            return {}
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def weights_stamp(self) -> list[tuple[str, int, int, int]]:
        """Changes whenever the weights may have."""
        stamp = []
        for name in self.weight_files():
            self.read_bytes(name, 64)
            status = (self.path / name).stat()
            stamp.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return stamp
