"""Phi-1, Phi-1.5 and Phi-2 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    Fuse,
    GgufImport,
    MlcImport,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_phi.config import PhiConfig
from modelbay_phi.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> PhiConfig:
    return PhiConfig.read(settings)


@hookimpl
def build_model(config: PhiConfig) -> "LanguageModel":
    from modelbay_phi.model import Phi

    return Phi(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Rename("q_layernorm", "q_norm"),
        Rename("k_layernorm", "k_norm"),
        Rename("dense", "o_proj"),
        Rename("^final_layernorm", "norm"),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    instruct = ChatFormat(
        user="Instruct: {content}\n",
        assistant="Output: {content}\n",
        reply="Output:",
        stops=["<|endoftext|>"],
    )
    return {"phi-2": instruct}


@hookimpl
def import_gguf() -> GgufImport:
    return GgufImport(rules=[Rename("up_proj", "fc1"), Rename("down_proj", "fc2")])


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
