"""GLM-4-0414, GLM-4.5 and their successors for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    GgufImport,
    Ignore,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_glm4.config import Glm4Config
from modelbay_glm4.gguf import read_gguf
from modelbay_glm4.names import block_rules

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Glm4Config:
    return Glm4Config.read(settings)


@hookimpl
def build_model(config: Glm4Config) -> "LanguageModel":
    from modelbay_glm4.model import Glm4

    return Glm4(config)


@hookimpl
def parameter_map(config: Glm4Config) -> list[Rule]:
    drafts = range(config.layers, config.layers + config.draft_layers)
    return [
        Rename("^model", ""),
        *(Ignore(f"^layers.{layer}", because="it is a draft head") for layer in drafts),
        *block_rules(config),
    ]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # There is no end-of-turn token: a turn ends where the next one begins.
    return Conversation(render=template, stop_tokens=("<|user|>", "<|observation|>"))


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
