"""`Folder`: the interface to every kind of model folder, implemented for transformers' format.

Code above this package calls these methods and never asks which kind it has. A new kind overrides
those that differ, and `kinds.open_folder` learns to recognize it.
"""

import contextlib
import copy
import fnmatch
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Self

import attrs

from modelbay.checkpoint import limits
from modelbay.checkpoint.files import decode_text, inside, parse_object, read_start, read_whole
from modelbay.checkpoint.links import refuse_outside_link
from modelbay.checkpoint.pickled import open_pickled
from modelbay.checkpoint.quantized.declared import quantizer_settings, read_declared
from modelbay.checkpoint.quantized.joined import join_quantized
from modelbay.checkpoint.tensors import StoredTensor, open_safetensors
from modelbay.errors import CheckpointError, RequestError
from modelbay.json_types import Json
from modelbay.plugin import ModelConfig, Rule, Settings
from modelbay.plugin.mapping import find
from modelbay.quantization.schemes import Scheme
from modelbay.registry.family import Family

ADAPTER_CONFIG = "adapter_config.json"
CHAT_CONFIG = "mlc-chat-config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
"""In order of preference. Each may be split into shards, which `<name>.index.json` lists."""
TEKKEN = "tekken.json"
TOKEN_LISTS = "*vocab*.txt"
_LITERAL = re.compile(r"""(\d+ )?b?(['"]).+\2( \d+)?\s""")
DENSE_FOLDERS = ("2_Dense", "3_Dense", "4_Dense")
"""Where sentence-transformers saves the layers after the pooling."""
SMALL_FILES = {
    "1_Pooling/config.json",
    *(f"{folder}/{name}" for folder in DENSE_FOLDERS for name in ("config.json", *WEIGHT_FILES)),
    "added_tokens.json",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    "modules.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    TEKKEN,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
}
"""All that a model may have beside its weights: the tokenizer, the template and the settings."""


@attrs.frozen(kw_only=True)
class SavedTemplate:
    """The chat format that `gen_config` recorded, in one of three forms."""

    inline: Settings | None = None
    name: str | None = None
    jinja: str | None = None
    is_fallback: bool
    """Whether the model's own template wins. MLC's `gen_config` always records some format."""


class Folder:
    """A checkpoint in transformers' format. Implements `modelbay.plugin.Checkpoint`."""

    takes_adapter = True
    """Whether its tensors have the names that an adapter was trained against."""
    is_private: bool | None = None
    """Whether its hub repository is private; `None` if that is unknown or it is local."""
    weight_names: tuple[str, ...] = WEIGHT_FILES

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: dict[str, Settings] = {}

    # Files

    def owner_of(self, name: str) -> "Folder":
        """The folder that supplies a file. An adapter or an original may stand in for this one."""
        return self

    def path_of(self, name: str) -> Path:
        return self.owner_of(name).path / name

    def has_file(self, name: str) -> bool:
        """A broken link counts as a file, so that reading it reports what is wrong."""
        return os.path.lexists(file := self.path_of(name)) and not os.path.isdir(file)

    def file_names(self) -> list[str]:
        try:
            return [name for name in sorted(os.listdir(self.path)) if self.has_file(name)]
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}.") from error

    def read_bytes(self, name: str, count: int | None = None) -> bytes:
        if name.endswith((".jinja", ".txt")):  # A link could put any private file into a prompt.
            refuse_outside_link(self.owner_of(name).path, name)
        file = self.path_of(name)
        return read_whole(file) if count is None else read_start(file, count)

    def read_text(self, name: str) -> str:
        return decode_text(self.read_bytes(name), self.path_of(name))

    def settings(self, name: str) -> Settings:
        """A JSON file of the folder, parsed once. It is empty if the file is absent."""
        if name not in self._settings:
            if not self.has_file(name):  # Not remembered, since it may yet be downloaded.
                return Settings({}, name)
            file = self.path_of(name)
            values = parse_object(decode_text(read_whole(file, limits.JSON_BYTES), file), file)
            self._settings[name] = Settings(values, name)
        return self._settings[name]

    # The architecture

    def model_type(self) -> str:
        if self.has_file("config.json"):
            return self.settings("config.json").text("model_type")
        if self.has_file(ADAPTER_CONFIG):
            raise CheckpointError(
                f"{self.path} is an adapter, not a model. Run it beside the model that it was "
                f"trained on, or merge it:\n  modelbay serve MODEL --lora-modules NAME={self.path}"
                f"\n  modelbay convert MODEL --lora-adapter {self.path} -o FOLDER"
            )
        raise CheckpointError(
            f"{self.path} has no config.json. Give a checkpoint in transformers' format, or a "
            "GGUF file."
        )

    def plugin_name(self) -> str | None:
        """The plugin to prefer where several claim the model's type."""
        return None

    def read_by(self, family: Family, original: "Folder | None" = None) -> Self:
        """This folder with a config.json that the family's plugin can parse.

        GGUF files and MLC's folders translate theirs here. `original` supplies what a conversion
        lost.
        """
        if original is not None:
            raise RequestError(
                f"{self.path} has all of its config. Leave out --original-config, which is for "
                "folders that MLC-LLM converted."
            )
        return self

    def check_complete(self) -> None:
        """Refuse a folder that lacks settings on which the model's results depend."""

    def parse_config(self, family: Family) -> ModelConfig:
        settings = self.settings("config.json")
        settings.require("is_causal", True)  # Off in some embedding models.
        limits.check_sizes(config := family.parse_config(settings, self))
        return config

    def with_config(self, values: Mapping[str, Json], source: str | None = None) -> Self:
        """A copy that has `values` as its config.json. Errors name `source` as their file."""
        changed = copy.copy(self)
        config = Settings(values, source or self.settings("config.json").source)
        changed._settings = self._settings | {"config.json": config}
        return changed

    # What was saved with the model

    def saved_options(self) -> Settings:
        """Defaults for the engine's options."""
        return Settings({})

    def saved_template(self) -> SavedTemplate | None:
        config = self.settings(CHAT_CONFIG)
        match config.values.get("conv_template"):
            case dict():
                return SavedTemplate(inline=config.section("conv_template"), is_fallback=True)
            case None:
                return None
        return SavedTemplate(name=config.text("conv_template"), is_fallback=True)

    # Weights

    def rules(self, family: Family, config: ModelConfig) -> Sequence[Rule]:
        """The rules that turn `tensors` into the model's parameters."""
        return family.parameter_map(config)

    def mismatch_advice(self, family: Family) -> str:
        """Lines to add to the error if the tensors are not the model's parameters."""
        return ""

    def token_list(self) -> str | None:
        """The name of a vocabulary file that lists its tokens as Python literals, if any."""
        for name in sorted(fnmatch.filter(self.file_names(), TOKEN_LISTS)):
            start = self.read_bytes(name, 256)
            if _LITERAL.match(start.decode(json.detect_encoding(start), "replace")):
                return name
        return None

    def stored_scheme(self) -> Scheme | None:
        """The quantization that the weights already have, judged without reading them."""
        declared = read_declared(self)
        return declared.scheme(self.settings("config.json")) if declared else None

    def keeps_quantization(self, asked: str | None) -> bool:
        """Whether `-q asked` means to use the stored weights without quantizing them again."""
        stored = self.stored_scheme()
        return stored is not None and asked in (None, stored.name)

    def weights_entry(self, present: Collection[str]) -> str | None:
        """The file among `present` that holds the tensors, or the JSON index of their shards."""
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
        """The files that hold the tensors, downloaded or not. Empty if none is known."""
        if (entry := self.weights_entry(self.file_names())) is None:
            return []
        return self.shards(entry) if entry.endswith(".json") else [entry]

    def weights_are_here(self) -> bool:
        files = self.weight_files()
        return bool(files) and all(os.path.isfile(self.path / name) for name in files)

    def shards(self, index: str) -> list[str]:
        """The files that the index `index` lists."""
        names = self.settings(index).section("weight_map").values.values()
        shards = sorted({inside(name, index) for name in names})
        if len(shards) > limits.SHARDS:
            raise limits.exceeded(index, limits.SHARDS, "shards")
        return shards

    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors, with each quantized matrix joined into one under its unquantized name."""
        declared = read_declared(self)
        return join_quantized(self.stored_tensors(), declared)

    def stored_tensors(self) -> dict[str, StoredTensor]:
        """The tensors exactly as the files hold them, with codes and scales apart."""
        files = self.weight_files()
        if not files:
            raise CheckpointError(
                f"{self.path} has no weights: expected {' or '.join(self.weight_names)}, or shards "
                "with an index. Download the checkpoint in that form."
            )
        found: dict[str, StoredTensor] = {}
        listed, settled, repeated = self._weight_map(), set(), set()
        for name in files:
            self.read_bytes(name, 64)
            tensors = (open_pickled if name.endswith((".bin", ".pt")) else open_safetensors)(
                self.path / name
            )
            for key, tensor in tensors.items():
                limits.check_tensor(tensor.name, tensor.shape, name)
                if key in found:
                    repeated.add(key)
                if listed.get(key) == name:  # Another shard may hold a stale copy.
                    settled.add(key)
                    found[key] = tensor
                else:
                    found.setdefault(key, tensor)
            if len(found) > limits.TENSORS:
                raise limits.exceeded(self.path, limits.TENSORS, "tensors")
        if unsettled := repeated - settled:
            raise CheckpointError(
                f"Several shards in {self.path} hold {min(unsettled)}, and the index names none of "
                "them. The shards are from different checkpoints: download them again."
            )
        return found

    def tensor_shapes(self) -> Mapping[str, tuple[int, ...]]:
        if not self.weights_are_here():
            return {}
        tensors = self.stored_tensors()
        with contextlib.suppress(CheckpointError):  # A form that cannot run can be inspected.
            tensors = join_quantized(tensors, read_declared(self))
        return {name: tensor.shape for name, tensor in tensors.items()}

    def lacks(self, pattern: str) -> bool:
        """Whether the weights are here, and no tensor matches `pattern`."""
        return self.weights_are_here() and not any(find(pattern, n) for n in self.tensor_shapes())

    def original_shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the original checkpoint's tensors, by the names that adapters use."""
        return self.tensor_shapes()

    def weights_stamp(self) -> list[object]:
        """A part of cache keys, which changes whenever the weights may have changed."""
        stamp: list[object] = [str(self.path.resolve()), dict(quantizer_settings(self).values)]
        stamp.append(self._weight_map())
        for name in self.weight_files():
            self.read_bytes(name, 64)
            status = (self.path / name).stat()
            stamp.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return stamp

    def _weight_map(self) -> Mapping[str, Json]:
        """The shard of each tensor, if there is an index."""
        entry = self.weights_entry(self.file_names()) or ""
        return self.settings(entry).section("weight_map").values if entry.endswith(".json") else {}
