"""Qwen3.5 and Qwen3-Next for modelbay."""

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
    Regroup,
    Rename,
    Reshape,
    Role,
    Rule,
    Settings,
    Stack,
    Transpose,
    hookimpl,
    image_settings,
)
from modelbay_qwen3_5.config import Qwen35Config
from modelbay_qwen3_5.gguf import read_gguf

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
    delta = config.delta
    group = delta.value_heads // delta.key_heads
    key, values = delta.key_size, group * delta.value_size
    rules: list[Rule] = [
        Ignore("mtp", because="the draft head is not run"),
        # Not MLX's `language_model.model`: those files hold other values for the norms.
        Rename("^model", ""),
        Rename("^language_model", ""),
        *(
            config.tower.rules("visual")
            if config.tower
            else [Ignore("visual", because="the config has no tower")]
        ),
        # Qwen3-Next stores these two key head by key head. Qwen3.5 stores their parts.
        Regroup("in_proj_qkvz", rows=(key, key, values, values)),
        Regroup("in_proj_ba", rows=(group, group)),
        Fuse("in_proj_qkvz", parts=("in_proj_qkv", "in_proj_z")),
        Fuse("in_proj_ba", parts=("in_proj_b", "in_proj_a")),
        Reshape("conv1d.weight", (-1, delta.conv_size)),
        Transpose("conv1d.weight"),
        # Each head's query is followed by its gate.
        Regroup("self_attn.q_proj", rows=(config.head_dim, config.head_dim)),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]
    if mixture := config.mixture:
        rules += [
            # The experts may be stored in two tensors of three axes, with or without `.weight`.
            Reshape("experts.gate_up_proj", (-1, config.hidden_size)),
            Reshape("experts.down_proj", (-1, mixture.inner)),
            Rename("experts.gate_up_proj.weight", "experts.gate_up_proj"),
            Rename("experts.down_proj.weight", "experts.down_proj"),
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
