"""Gemma 1, 2 and 3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    MlcImport,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_gemma.config import GemmaConfig
from modelbay_gemma.gguf import read_gguf
from modelbay_gemma.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> GemmaConfig:
    return GemmaConfig.read(settings)


@hookimpl
def build_model(config: GemmaConfig) -> "LanguageModel":
    from modelbay_gemma.model import Gemma

    return Gemma(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Ignore("vision_tower", because="only the text model is run"),
        Ignore("multi_modal_projector", because="only the text model is run"),
        # transformers 4 writes `language_model.model`, and 5 may write `model.language_model`.
        Rename("^model", ""),
        Rename("^language_model", ""),
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # Gemma 1 lists only <eos>, with which its template never ends a turn.
    return Conversation(render=template, stop_tokens=("<end_of_turn>",))


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    turns = ChatFormat(
        prefix=["<bos>"],
        user="<start_of_turn>user\n{content}<end_of_turn>\n",
        assistant="<start_of_turn>model\n{content}<end_of_turn>\n",
        reply="<start_of_turn>model\n",
        stops=["<eos>", "<end_of_turn>"],
    )
    return {"gemma_instruction": turns, "gemma3_instruction": turns}


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
