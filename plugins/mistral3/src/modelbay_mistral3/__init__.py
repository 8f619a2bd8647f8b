"""Ministral 3 and the text of Mistral Small 3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    Rename,
    Rule,
    Settings,
    Vocabulary,
    hookimpl,
)
from modelbay_mistral3.config import Mistral3Config
from modelbay_mistral3.gguf import read_gguf
from modelbay_mistral3.prompt import own_format

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Mistral3Config:
    return Mistral3Config.read(settings)


@hookimpl
def build_model(config: Mistral3Config) -> "LanguageModel":
    from modelbay_mistral3.model import Mistral3

    return Mistral3(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Ignore("vision_tower", because="only the text model is run"),
        Ignore("multi_modal_projector", because="only the text model is run"),
        # transformers 4 puts language_model first, and transformers 5 second.
        Rename("^model", ""),
        Rename("^language_model", ""),
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    return Conversation(render=template) if template else own_format(vocabulary)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
