"""SmolVLM and Idefics3 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    PictureInput,
    PictureTag,
    Precision,
    Rename,
    Role,
    Rule,
    Settings,
    hookimpl,
    image_settings,
    siglip_rules,
)
from modelbay_idefics3.config import Idefics3Config
from modelbay_idefics3.pictures import prepare

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Idefics3Config:
    return Idefics3Config.read(settings)


@hookimpl
def build_model(config: Idefics3Config) -> "LanguageModel":
    from modelbay_idefics3.model import Idefics3

    return Idefics3(config)


@hookimpl
def parameter_map(config: Idefics3Config) -> list[Rule]:
    return [
        Rename("^model", ""),
        *siglip_rules("^vision_model", "tower", config.tower),
        Rename("^text_model", ""),
        Rename("connector.modality_projection.proj", "projection"),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    return Conversation(
        render=template, stop_tokens=("<end_of_utterance>",), picture_tag=PictureTag("<image>")
    )


@hookimpl
def preprocess_image(
    config: Idefics3Config, checkpoint: Checkpoint, image: "Image", detail: str
) -> PictureInput:
    return prepare(image, image_settings(checkpoint), config.tower, detail)
