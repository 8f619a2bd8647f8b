"""Mixtral for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    Fuse,
    GgufImport,
    Rename,
    Reshape,
    Rule,
    Settings,
    Stack,
    hookimpl,
    unpair_rotary_rows,
)
from modelbay_mixtral.config import MixtralConfig
from modelbay_mixtral.formats import FORMATS

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> MixtralConfig:
    return MixtralConfig.read(settings)


@hookimpl
def build_model(config: MixtralConfig) -> "LanguageModel":
    from modelbay_mixtral.model import Mixtral

    return Mixtral(config)


@hookimpl
def parameter_map(config: MixtralConfig) -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Rename("block_sparse_moe", "mlp"),
        Fuse("experts.*.gate_up_proj", parts=("w1", "w3")),
        Rename("w2", "down_proj"),
        # transformers 5 may store all the experts in two tensors of three axes.
        Reshape("experts.gate_up_proj", (-1, config.hidden_size)),
        Reshape("experts.down_proj", (-1, config.intermediate_size)),
        Rename("experts.gate_up_proj", "experts.gate_up_proj.weight"),
        Rename("experts.down_proj", "experts.down_proj.weight"),
        Stack("experts"),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    return FORMATS


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    names = [Rename("gate_proj", "w1"), Rename("up_proj", "w3")]
    return GgufImport(rules=[*unpair_rotary_rows(settings), *names])
