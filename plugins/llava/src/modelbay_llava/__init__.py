"""LLaVA-1.5 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    Ignore,
    PictureInput,
    Precision,
    Rename,
    Role,
    Rule,
    Settings,
    Vocabulary,
    clip_rules,
    hookimpl,
    image_settings,
)
from modelbay_llava.config import LlavaConfig
from modelbay_llava.prompt import TAG, Renderer

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> LlavaConfig:
    return LlavaConfig.read(settings)


@hookimpl
def build_model(config: LlavaConfig) -> "LanguageModel":
    from modelbay_llava.model import Llava

    return Llava(config)


@hookimpl
def parameter_map(config: LlavaConfig) -> list[Rule]:
    return [
        *clip_rules("vision_tower", "tower", width=config.tower.width, layers=config.tower.layers),
        # transformers 4 writes `language_model.model`, and 5 may write `model.language_model`.
        Rename("^model", ""),
        Rename("^language_model", ""),
        Rename("^model", ""),
        Rename("multi_modal_projector.linear_1", "projector.fc1"),
        Rename("multi_modal_projector.linear_2", "projector.fc2"),
        Fuse("^layers.*.self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    return Conversation(render=Renderer(vocabulary, template), placeholders=(TAG,))


@hookimpl
def preprocess_image(config: LlavaConfig, checkpoint: Checkpoint, image: "Image") -> PictureInput:
    from modelbay_llava.pictures import prepare

    return prepare(image, image_settings(checkpoint), config.tower)


@hookimpl
def chat_formats() -> dict[str, ChatFormat | None]:
    # MLC-LLM's format loses the first "USER:".
    return {"llava": None}
