"""Qwen2, Qwen3 and their mixtures of experts for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    ChatTemplate,
    Conversation,
    Fuse,
    GgufImport,
    MlcImport,
    Rename,
    Reshape,
    Rule,
    Settings,
    Stack,
    hookimpl,
)
from modelbay_qwen.config import QwenConfig
from modelbay_qwen.formats import FORMATS
from modelbay_qwen.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> QwenConfig:
    return QwenConfig.read(settings)


@hookimpl
def build_model(config: QwenConfig) -> "LanguageModel":
    from modelbay_qwen.model import Qwen

    return Qwen(config)


@hookimpl
def parameter_map(config: QwenConfig) -> list[Rule]:
    rules: list[Rule] = [
        Rename("^model", ""),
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
def conversation_template(template: ChatTemplate | None) -> Conversation:
    # Base models have the chat template too, but do not list the token that ends its turns.
    return Conversation(render=template, stop_tokens=("<|im_end|>",))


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
