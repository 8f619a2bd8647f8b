"""StableLM for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    Checkpoint,
    Fuse,
    GgufImport,
    MlcImport,
    Rename,
    Rule,
    Settings,
    Stack,
    hookimpl,
)
from modelbay_stablelm.config import StableLMConfig
from modelbay_stablelm.gguf import read_gguf
from modelbay_stablelm.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> StableLMConfig:
    return StableLMConfig.read(settings)


@hookimpl
def build_model(config: StableLMConfig) -> "LanguageModel":
    from modelbay_stablelm.model import StableLM

    return StableLM(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^model", ""),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Stack("norms"),
        Rename("q_layernorm.norms", "q_norm"),
        Rename("k_layernorm.norms", "k_norm"),
        Fuse("mlp.gate_up_proj", parts=("gate_proj", "up_proj")),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    turn = "<|{role}|>\n{content}<|endoftext|>"
    zephyr = ChatFormat(user=turn, assistant=turn, reply="<|assistant|>\n", stops=["<|endoftext|>"])
    return {"stablelm-2": zephyr, "stablelm-3b": zephyr}


@hookimpl
def import_gguf(settings: Settings, checkpoint: Checkpoint) -> GgufImport:
    return read_gguf(settings, checkpoint)


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
