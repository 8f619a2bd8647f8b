"""Ministral 3 and Mistral Small 3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    PictureInput,
    Precision,
    Rename,
    Role,
    Rule,
    Settings,
    Vocabulary,
    hookimpl,
    image_settings,
)
from modelbay_mistral3.config import Mistral3Config
from modelbay_mistral3.gguf import read_gguf
from modelbay_mistral3.prompt import PICTURE, builtin_conversation

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Mistral3Config:
    return Mistral3Config.read(settings, checkpoint)


@hookimpl
def build_model(config: Mistral3Config) -> "LanguageModel":
    from modelbay_mistral3.model import Mistral3

    return Mistral3(config)


@hookimpl
def parameter_map(config: Mistral3Config) -> list[Rule]:
    unused = [
        Ignore(name, because="the config has no tower")
        for name in ("vision_tower", "multi_modal_projector")
    ]
    return [
        *(config.tower.rules() if config.tower else unused),
        # transformers 4 puts language_model first, and transformers 5 second.
        Rename("^model", ""),
        Rename("^language_model", ""),
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def preprocess_image(
    config: Mistral3Config, checkpoint: Checkpoint, image: "Image", detail: str
) -> PictureInput | None:
    return config.tower.prepare(image, image_settings(checkpoint), detail) if config.tower else None


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    return (
        Conversation(render=template, picture_tag=PICTURE)
        if template
        else builtin_conversation(vocabulary)
    )


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
