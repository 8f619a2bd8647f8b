"""DeepSeek-V2 and V3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    Checkpoint,
    GgufImport,
    Ignore,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_deepseek.config import DeepSeekConfig
from modelbay_deepseek.gguf import read_gguf
from modelbay_deepseek.names import block_rules

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> DeepSeekConfig:
    return DeepSeekConfig.read(settings)


@hookimpl
def build_model(config: DeepSeekConfig) -> "LanguageModel":
    from modelbay_deepseek.model import DeepSeek

    return DeepSeek(config)


@hookimpl
def parameter_map(config: DeepSeekConfig) -> list[Rule]:
    drafts = range(config.layers, config.layers + config.draft_layers)
    return [
        Rename("^model", ""),
        *(Ignore(f"^layers.{layer}", because="it is a draft head") for layer in drafts),
        *block_rules(config),
    ]


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
