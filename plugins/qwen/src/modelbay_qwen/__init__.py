"""Qwen2, Qwen3, and their mixture-of-experts and vision models for modelbay."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    MlcImport,
    PictureInput,
    PictureTag,
    Placement,
    Precision,
    Rename,
    Reshape,
    Role,
    Rule,
    Settings,
    Stack,
    hookimpl,
    image_settings,
)
from modelbay_qwen.config import QwenConfig
from modelbay_qwen.formats import FORMATS
from modelbay_qwen.mlc import read_mlc
from modelbay_qwen.towers import tower_rules

if TYPE_CHECKING:
    from PIL.Image import Image

    from modelbay.layers import LanguageModel

_START, _END = "<|vision_start|>", "<|vision_end|>"
_PICTURE = PictureTag(f"{_START}<|image_pad|>{_END}", before=_START, after=_END)


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint) -> QwenConfig:
    return QwenConfig.read(settings, checkpoint)


@hookimpl
def build_model(config: QwenConfig) -> "LanguageModel":
    from modelbay_qwen.model import Qwen

    return Qwen(config)


@hookimpl
def parameter_map(config: QwenConfig) -> list[Rule]:
    rules: list[Rule] = [
        Rename("^model", ""),
        Rename("^language_model", ""),
        *(tower_rules(config.tower) if config.tower else ()),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]
    if mixture := config.mixture:
        rules += [
            # transformers 5 may store all the experts in two tensors of three axes.
            Reshape("experts.gate_up_proj", (-1, config.hidden_size)),
            Reshape("experts.down_proj", (-1, mixture.inner)),
            Rename("experts.gate_up_proj", "experts.gate_up_proj.weight"),
            Rename("experts.down_proj", "experts.down_proj.weight"),
            Stack("experts"),
        ]
    return rules


@hookimpl
def quantization_map() -> dict[Role, Precision]:
    return {Role.VISION: Precision.AT_LEAST_8_BITS}


@hookimpl
def preprocess_image(
    config: QwenConfig, checkpoint: Checkpoint, image: "Image", detail: str
) -> PictureInput | None:
    return config.tower.prepare(image, image_settings(checkpoint), detail) if config.tower else None


@hookimpl
def place_tokens(
    config: QwenConfig, length: int, pictures: Mapping[int, PictureInput]
) -> Placement | None:
    return config.tower.place(length, pictures) if config.tower else None


@hookimpl
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # Base models have the chat template too, but do not list the token that ends its turns.
    return Conversation(render=template, stop_tokens=("<|im_end|>",), picture_tag=_PICTURE)


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    return FORMATS


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return GgufImport(
        config={"norm_topk_prob": settings.text("model_type") == "qwen3_moe"},
        rules=[Reshape("shared_expert_gate.weight", (1, -1))],
    )


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
