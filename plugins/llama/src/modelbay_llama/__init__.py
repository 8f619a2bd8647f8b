"""Llama and Mistral for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    Fuse,
    GgufImport,
    Ignore,
    MlcImport,
    Rename,
    Rule,
    Settings,
    hookimpl,
    unpair_rotary_rows,
)
from modelbay_llama.config import LlamaConfig
from modelbay_llama.formats import FORMATS
from modelbay_llama.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> LlamaConfig:
    return LlamaConfig.read(settings)


@hookimpl
def build_model(config: LlamaConfig) -> "LanguageModel":
    from modelbay_llama.model import Llama

    return Llama(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    return FORMATS


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)


@hookimpl
def import_gguf(settings: Settings) -> GgufImport:
    return GgufImport(rules=unpair_rotary_rows(settings))
