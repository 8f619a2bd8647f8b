"""Phi-3-vision and Phi-3.5-vision for modelbay."""

import functools
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    CheckpointError,
    Conversation,
    Ignore,
    MlcImport,
    PictureInput,
    Precision,
    Rename,
    Reshape,
    Role,
    Rule,
    Settings,
    Vocabulary,
    clip_rules,
    hookimpl,
)
from modelbay_phi3v import prompt
from modelbay_phi3v.config import Phi3VConfig
from modelbay_phi3v.mlc import read_mlc

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Phi3VConfig:
    return Phi3VConfig.read(settings, checkpoint.tensor_shapes())


@hookimpl
def build_model(config: Phi3VConfig) -> "LanguageModel":
    from modelbay_phi3v.model import Phi3V

    return Phi3V(config)


@hookimpl
def parameter_map(config: Phi3VConfig) -> list[Rule]:
    return [
        *clip_rules("img_processor", "tower", width=config.tower.width, layers=config.tower.layers),
        Rename("^model", ""),
        Ignore("vision_embed_tokens.wte", because="it is another name of embed_tokens"),
        Rename("img_projection.0", "projection.fc1"),
        Rename("img_projection.2", "projection.fc2"),
        Reshape("sub_GN", (1, -1)),
        Rename("sub_GN", "row_end"),
        Reshape("glb_GN", (1, -1)),
        Rename("glb_GN", "tiles_end"),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def conversation_template(vocabulary: Vocabulary, template: ChatTemplate | None) -> Conversation:
    return Conversation(
        render=functools.partial(prompt.render, vocabulary, template) if template else None,
        # config.json names only </s>, which the model never writes.
        stop_tokens=("<|end|>", "<|endoftext|>"),
        placeholders=("<|image_",),
    )


@hookimpl
def preprocess_image(checkpoint: Checkpoint, image: "Image") -> PictureInput:
    from modelbay_phi3v.pictures import prepare

    if checkpoint.has_file("preprocessor_config.json"):
        return prepare(image, checkpoint.settings("preprocessor_config.json"))
    if "num_crops" not in (config := checkpoint.settings("config.json")):
        raise CheckpointError(
            "The model has no preprocessor_config.json, which says into how many crops a picture "
            "is cut. Copy it from the original checkpoint or, for a folder that MLC-LLM converted, "
            "give --original-config that checkpoint's folder or hub id."
        )
    return prepare(image, config)


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    turn = "<|{role}|>\n{content}<|end|>\n"
    return {"phi-3-vision": ChatFormat(user=turn, assistant=turn, reply="<|assistant|>\n")}


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
