"""The hooks of DeepSeek-V3's own draft head, for the speculative mode `mtp`."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    Checkpoint,
    CheckpointError,
    MultiTokenConfig,
    Rule,
    Settings,
    hookimpl,
    next_layer_rules,
)
from modelbay_deepseek.config import DeepSeekConfig
from modelbay_deepseek.names import block_rules

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel

Config = MultiTokenConfig[DeepSeekConfig]


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Config:
    model = DeepSeekConfig.read(settings)
    if not model.draft_layers or checkpoint.lacks(f"layers.{model.layers}.eh_proj"):
        raise CheckpointError(
            "This checkpoint has no head for multi-token prediction. Give one that has as "
            "draft_model, or choose another speculative mode."
        )
    return MultiTokenConfig.of(model)


@hookimpl
def build_model(config: Config) -> "LanguageModel":
    from modelbay.layers import MultiTokenHead, RMSNorm
    from modelbay_deepseek.model import Block

    model = config.model
    block = Block(model, model.layers)
    return MultiTokenHead(config, block, lambda: RMSNorm(model.hidden_size, model.norm_eps))


@hookimpl
def parameter_map(config: Config) -> list[Rule]:
    return [*next_layer_rules(config.model.layers), *block_rules(config.model)]
