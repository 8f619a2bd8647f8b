"""LFM2 and its mixture of experts for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatTemplate,
    Checkpoint,
    Conversation,
    Fuse,
    GgufImport,
    Rename,
    Reshape,
    Rule,
    Settings,
    Stack,
    Transpose,
    hookimpl,
)
from modelbay_lfm2.config import Lfm2Config
from modelbay_lfm2.gguf import read_gguf

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> Lfm2Config:
    return Lfm2Config.read(settings)


@hookimpl
def build_model(config: Lfm2Config) -> "LanguageModel":
    from modelbay_lfm2.model import Lfm2

    return Lfm2(config)


@hookimpl
def parameter_map(config: Lfm2Config) -> list[Rule]:
    rules: list[Rule] = [
        Rename("^model", ""),
        Rename("^embedding_norm", "norm"),
        Reshape("conv.conv.weight", (-1, config.conv_size)),
        Transpose("conv.conv.weight"),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Rename("q_layernorm", "q_norm"),
        Rename("k_layernorm", "k_norm"),
        Rename("self_attn.out_proj", "self_attn.o_proj"),
        Fuse("gate_up_proj", parts=("w1", "w3")),
        Rename("w2", "down_proj"),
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
    # A config may list only <|endoftext|>, with which the template never ends a turn.
    return Conversation(render=template, stop_tokens=("<|im_end|>",))


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)
