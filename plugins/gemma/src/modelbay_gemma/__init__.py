"""Gemma 1, 2 and 3 for modelbay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Ignore,
    MlcImport,
    PictureInput,
    PictureTag,
    Pixels,
    Placement,
    Precision,
    Rename,
    Role,
    Rule,
    Settings,
    Transpose,
    hookimpl,
    image_settings,
    siglip_rules,
    spans_of,
)
from modelbay_gemma.config import GemmaConfig
from modelbay_gemma.gguf import read_gguf
from modelbay_gemma.mlc import read_mlc

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> GemmaConfig:
    return GemmaConfig.read(settings, checkpoint)


@hookimpl
def build_model(config: GemmaConfig) -> "LanguageModel":
    from modelbay_gemma.model import Gemma

    return Gemma(config)


@hookimpl
def parameter_map(config: GemmaConfig) -> list[Rule]:
    projector = "multi_modal_projector"
    tower: list[Rule] = [
        Ignore(name, because="the config has no tower") for name in ("vision_tower", projector)
    ]
    if config.tower:
        tower = [
            *siglip_rules("vision_tower", "vision_tower", config.tower),
            Rename(f"{projector}.mm_soft_emb_norm", "picture_norm"),
            Rename(f"{projector}.mm_input_projection_weight", "picture_projection.weight"),
            Transpose("picture_projection"),
        ]
    return [
        *tower,
        # transformers 4 writes `language_model.model`, and 5 may write `model.language_model`.
        Rename("^model", ""),
        Rename("^language_model", ""),
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def preprocess_image(
    config: GemmaConfig, checkpoint: Checkpoint, image: "Image"
) -> PictureInput | None:
    if (tower := config.tower) is None:
        return None
    (settings := image_settings(checkpoint)).require("do_pan_and_scan", False)
    pixels, side = Pixels.read(settings, "bilinear"), tower.image_size
    patches = tower.patches(pixels.values(pixels.resized(image, side, side)))
    return PictureInput({"pixels": patches}, (tower.side // tower.merge) ** 2)


@hookimpl
def place_tokens(pictures: Mapping[int, PictureInput]) -> Placement:
    return spans_of(pictures)


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    tag = PictureTag("<start_of_image>", before="\n\n<start_of_image>", after="<end_of_image>\n\n")
    # Gemma 1 lists only <eos>, with which its template never ends a turn.
    return Conversation(render=template, stop_tokens=("<end_of_turn>",), picture_tag=tag)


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
