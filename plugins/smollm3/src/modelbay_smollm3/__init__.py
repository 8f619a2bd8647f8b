"""SmolLM3 for modelbay."""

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
from modelbay_smollm3.config import SmolLM3Config
from modelbay_smollm3.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> SmolLM3Config:
    return SmolLM3Config.read(settings)


@hookimpl
def build_model(config: SmolLM3Config) -> "LanguageModel":
    from modelbay_smollm3.model import SmolLM3

    return SmolLM3(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    return Conversation(render=template, stop_tokens=("<|im_end|>",))


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
