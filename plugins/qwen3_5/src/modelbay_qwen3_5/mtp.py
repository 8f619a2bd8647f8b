"""The hooks of Qwen3.5's own draft head, for the speculative mode `mtp`."""

from typing import TYPE_CHECKING

import attrs

from modelbay.plugin import (
    Checkpoint,
    CheckpointError,
    Ignore,
    MultiTokenConfig,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_qwen3_5.config import Qwen35Config
from modelbay_qwen3_5.names import block_rules

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel

Config = MultiTokenConfig[Qwen35Config]


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Config:
    model = Qwen35Config.read(settings, checkpoint)
    if checkpoint.lacks("mtp"):
        raise CheckpointError(
            "This checkpoint has no head for multi-token prediction. Give one that has as "
            "draft_model, or choose another speculative mode."
        )
    return MultiTokenConfig.of(_with_head_block(model))


@hookimpl
def build_model(config: Config) -> "LanguageModel":
    from modelbay.layers import MultiTokenHead
    from modelbay_qwen3_5.model import Block, zero_centred_norm

    model = config.model
    return MultiTokenHead(
        config, Block(model, 0), lambda: zero_centred_norm(model.hidden_size, model)
    )


@hookimpl
def parameter_map(config: Config) -> list[Rule]:
    return [
        Rename("^model.mtp", "mtp"),
        *(Ignore(name, because="it is the model's") for name in ("^model", "^lm_head", "visual")),
        Ignore("embed_tokens", because="it is borrowed"),
        Rename("^mtp", ""),
        Rename("^pre_fc_norm_embedding", "enorm"),
        Rename("^pre_fc_norm_hidden", "hnorm"),
        Rename("^fc", "eh_proj"),
        *block_rules(config.model),
    ]


def _with_head_block(model: Qwen35Config) -> Qwen35Config:
    """The config of the head's one block: full attention, and experts if the model has them."""
    mixture = model.mixture and attrs.evolve(model.mixture, layers=(0,))
    return attrs.evolve(model, attention_layers=(0,), mixture=mixture, tower=None)
