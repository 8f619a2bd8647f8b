"""OLMo 2 and OLMo 3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_olmo.config import OlmoConfig
from modelbay_olmo.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> OlmoConfig:
    return OlmoConfig.read(settings)


@hookimpl
def build_model(config: OlmoConfig) -> "LanguageModel":
    from modelbay_olmo.model import Olmo

    return Olmo(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # OLMo 3 ends its last turn with <|endoftext|>, which its config lists, and earlier turns with
    # <|im_end|>.
    return Conversation(render=template, stop_tokens=("<|im_end|>",))


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
