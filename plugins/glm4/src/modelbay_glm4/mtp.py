"""The hooks of GLM-4.5's own draft head, for the speculative mode `mtp`."""

from typing import TYPE_CHECKING

import attrs

from modelbay.plugin import (
    Checkpoint,
    CheckpointError,
    MultiTokenConfig,
    Rule,
    Settings,
    hookimpl,
    next_layer_rules,
)
from modelbay_glm4.config import Glm4Config
from modelbay_glm4.names import block_rules

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel

Config = MultiTokenConfig[Glm4Config]


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Config:
    model = Glm4Config.read(settings)
    if not model.draft_layers or checkpoint.lacks(f"layers.{model.layers}.eh_proj"):
        raise CheckpointError(
            "This checkpoint has no head for multi-token prediction. Give one that has as "
            "draft_model, or choose another speculative mode."
        )
    return MultiTokenConfig.of(_with_head_block(model))


@hookimpl
def build_model(config: Config) -> "LanguageModel":
    from modelbay.layers import MultiTokenHead, RMSNorm
    from modelbay_glm4.model import Block

    model = config.model
    block = Block(model, model.layers)
    return MultiTokenHead(config, block, lambda: RMSNorm(model.hidden_size, model.norm_eps))


@hookimpl
def parameter_map(config: Config) -> list[Rule]:
    return [*next_layer_rules(config.model.layers), *block_rules(config.model)]


def _with_head_block(model: Glm4Config) -> Glm4Config:
    """The config in which the head's block, the one after the model's last, has experts."""
    return attrs.evolve(model, sparse_layers=(model.layers,))
