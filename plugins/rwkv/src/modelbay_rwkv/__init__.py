"""RWKV 4 to 7 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Conversation,
    GgufImport,
    Rule,
    Settings,
    Vocabulary,
    hookimpl,
)
from modelbay_rwkv.config import RWKVConfig
from modelbay_rwkv.gguf import read_gguf
from modelbay_rwkv.names import rules_for
from modelbay_rwkv.prompt import END_OF_TURN, render

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> RWKVConfig:
    return RWKVConfig.read(settings)


@hookimpl
def build_model(config: RWKVConfig) -> "LanguageModel":
    from modelbay_rwkv.model import RWKV

    return RWKV(config)


@hookimpl
def parameter_map(config: RWKVConfig) -> list[Rule]:
    return rules_for(config)


@hookimpl
def conversation_template(
    config: RWKVConfig, vocabulary: Vocabulary, template: ChatTemplate | None
) -> Conversation | None:
    if config.version == 4 or vocabulary.token_id(END_OF_TURN) is None:
        return None
    return Conversation(render=template or render, stop_tokens=(END_OF_TURN,), reply_prefix=" ")


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    world = ChatFormat(
        system="User: hi\n\nAssistant: {content}",
        default_system="Hi. I am your assistant and I will provide expert full response in full "
        "details. Please feel free to ask any question and I will always answer it.",
        user="User: {content}\n\n",
        assistant="Assistant: {content}\n\n",
        reply="Assistant: ",
        stops=["\n\n"],
    )
    return {"rwkv_world": world}


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
