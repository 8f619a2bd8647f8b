"""Gemma 4 for modelbay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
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
    expert_rules,
    hookimpl,
    image_settings,
    spans_of,
)
from modelbay_gemma4.config import Gemma4Config
from modelbay_gemma4.gguf import read_gguf

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> Gemma4Config:
    return Gemma4Config.read(settings, checkpoint)


@hookimpl
def build_model(config: Gemma4Config) -> "LanguageModel":
    from modelbay_gemma4.model import Gemma4

    return Gemma4(config)


@hookimpl
def parameter_map(config: Gemma4Config) -> list[Rule]:
    unused = ["audio_tower", "embed_audio"]
    if not config.tower:
        unused += ["vision_tower", "embed_vision"]
    rules: list[Rule] = [
        *(Ignore(name, because="that tower is not run") for name in unused),
        Rename("^model", ""),
        Rename("^language_model", ""),
        *(config.tower.rules() if config.tower else ()),
        Fuse("^layers.*.mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
        Fuse("experts.*.gate_up_proj", parts=("gate_proj", "up_proj")),
        *expert_rules(width=config.hidden_size, inner=config.expert_size),
    ]
    for number, layer in enumerate(config.each_layer):
        own, parts = f"^layers.{number}.self_attn", ["q_proj", "k_proj", "v_proj"]
        if layer.reads is not None:
            unused = [*parts[1:], "k_norm"]
            rules += [Ignore(f"{own}.{name}", because="its keys are shared") for name in unused]
        rules.append(Fuse(f"{own}.qkv_proj", parts=parts[: layer.projections]))
    return rules


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def preprocess_image(
    config: Gemma4Config, checkpoint: Checkpoint, image: "Image", detail: str
) -> PictureInput | None:
    return config.tower.prepare(image, image_settings(checkpoint), detail) if config.tower else None


@hookimpl
def place_tokens(config: Gemma4Config, pictures: Mapping[int, PictureInput]) -> Placement | None:
    return spans_of(pictures) if config.pictures_see_both_ways else None


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    tag = PictureTag("<|image|>", before="<|image>", after="<image|>")
    # After its tool calls, the model writes <|tool_response> and waits for the results.
    return Conversation(
        render=template, stop_tokens=("<turn|>", "<|tool_response>"), picture_tag=tag
    )


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
