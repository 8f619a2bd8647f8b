"""Qwen3.5 and Qwen3-Next for modelbay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    GgufImport,
    Ignore,
    PictureInput,
    PictureTag,
    Placement,
    Precision,
    Rename,
    Role,
    Rule,
    Settings,
    hookimpl,
    image_settings,
)
from modelbay_qwen3_5.config import Qwen35Config
from modelbay_qwen3_5.gguf import read_gguf
from modelbay_qwen3_5.names import block_rules

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel

_START, _END = "<|vision_start|>", "<|vision_end|>"
_PICTURE = PictureTag(f"{_START}<|image_pad|>{_END}", before=_START, after=_END)


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Qwen35Config:
    return Qwen35Config.read(settings, checkpoint)


@hookimpl
def build_model(config: Qwen35Config) -> "LanguageModel":
    from modelbay_qwen3_5.model import Qwen35

    return Qwen35(config)


@hookimpl
def parameter_map(config: Qwen35Config) -> list[Rule]:
    return [
        Ignore("mtp", because="it is a draft head"),
        # MLX's `language_model.model` is left unmapped on purpose: its norms hold other values.
        Rename("^model", ""),
        Rename("^language_model", ""),
        *(
            config.tower.rules("visual")
            if config.tower
            else [Ignore("visual", because="the config has no tower")]
        ),
        *block_rules(config),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def preprocess_image(
    config: Qwen35Config, checkpoint: Checkpoint, image: "Image", detail: str
) -> PictureInput | None:
    return config.tower.prepare(image, image_settings(checkpoint), detail) if config.tower else None


@hookimpl
def place_tokens(
    config: Qwen35Config, length: int, pictures: Mapping[int, PictureInput]
) -> Placement | None:
    return config.tower.place(length, pictures) if config.tower else None


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # A config may list only <|endoftext|>, with which the template never ends a turn.
    return Conversation(render=template, stop_tokens=("<|im_end|>",), picture_tag=_PICTURE)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return read_gguf(settings)
