"""Phi-3, Phi-3.5 and Phi-4-mini for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    MlcImport,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_phi3.config import Phi3Config
from modelbay_phi3.formats import FORMATS
from modelbay_phi3.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Phi3Config:
    return Phi3Config.read(settings)


@hookimpl
def build_model(config: Phi3Config) -> "LanguageModel":
    from modelbay_phi3.model import Phi3

    return Phi3(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [Rename("^model", "")]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # config.json names only <|endoftext|>, and fine-tunes often lose generation_config.json.
    return Conversation(render=template, stop_tokens=("<|end|>", "<|endoftext|>"))


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    return FORMATS


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)


@hookimpl
def import_gguf() -> GgufImport:
    return GgufImport(
        rules=[
            Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
            Rename("up_proj", "gate_up_proj"),
        ],
        stripping=("</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
        space_after_control=True,
    )
