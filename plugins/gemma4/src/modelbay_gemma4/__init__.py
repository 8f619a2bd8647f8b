"""Gemma 4 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    Rename,
    Rule,
    Settings,
    expert_rules,
    hookimpl,
)
from modelbay_gemma4.config import Gemma4Config
from modelbay_gemma4.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Gemma4Config:
    return Gemma4Config.read(settings)


@hookimpl
def build_model(config: Gemma4Config) -> "LanguageModel":
    from modelbay_gemma4.model import Gemma4

    return Gemma4(config)


@hookimpl
def parameter_map(config: Gemma4Config) -> list[Rule]:
    towers = ("vision_tower", "audio_tower", "embed_vision", "embed_audio")
    rules: list[Rule] = [
        *(Ignore(name, because="only the text model is run") for name in towers),
        Rename("^model", ""),
        Rename("^language_model", ""),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
        *expert_rules(width=config.hidden_size, inner=config.expert_size),
    ]
    for number, layer in enumerate(config.each_layer):
        own, parts = f"^layers.{number}.self_attn", ["q_proj", "k_proj", "v_proj"]
        if layer.reads is not None:
            unused = (*parts[1:], "k_norm")
            rules += [Ignore(f"{own}.{name}", because="its keys are shared") for name in unused]
        rules.append(Fuse(f"{own}.qkv_proj", parts=parts[: layer.projections]))
    return rules


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # After its calls, the model opens the place for their results.
    return Conversation(render=template, stop_tokens=("<turn|>", "<|tool_response>"))


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
