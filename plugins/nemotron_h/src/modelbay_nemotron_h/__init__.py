"""Nemotron-H for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    Rename,
    Reshape,
    Rule,
    Settings,
    Transpose,
    expert_rules,
    hookimpl,
)
from modelbay_nemotron_h.config import NemotronHConfig
from modelbay_nemotron_h.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> NemotronHConfig:
    return NemotronHConfig.read(settings)


@hookimpl
def build_model(config: NemotronHConfig) -> "LanguageModel":
    from modelbay_nemotron_h.model import NemotronH

    return NemotronH(config)


@hookimpl
def parameter_map(config: NemotronHConfig) -> list[Rule]:
    width = config.latent_size or config.hidden_size
    return [
        Ignore("mtp", because="it is a draft head"),
        Rename("^backbone", ""),
        Rename("^model", ""),
        Rename("^embedding", "embed_tokens"),
        Rename("^embeddings", "embed_tokens"),
        Rename("^norm_f", "norm"),
        Reshape("conv1d.weight", (-1, config.mamba.conv_size)),
        Transpose("conv1d.weight"),
        Fuse("qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        *expert_rules(width=width, inner=config.expert_size, first="up_proj"),
    ]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # Nano 2 ends a turn with the first, and Nemotron 3 with the second.
    return Conversation(render=template, stop_tokens=("<SPECIAL_12>", "<|im_end|>"))


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
