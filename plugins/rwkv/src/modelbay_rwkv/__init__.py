"""RWKV-4 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import ChatFormat, Rename, Reshape, Rule, Settings, hookimpl
from modelbay_rwkv.config import RWKVConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> RWKVConfig:
    return RWKVConfig.read(settings)


@hookimpl
def build_model(config: RWKVConfig) -> "LanguageModel":
    from modelbay_rwkv.model import RWKV

    return RWKV(config)


@hookimpl
def parameter_map() -> list[Rule]:
    return [
        Rename("^rwkv", ""),
        Rename("^embeddings", "embed_tokens"),
        # Moved out of the first block, so that all blocks are alike.
        Rename("^blocks.0.pre_ln", "pre_ln"),
        Rename("^blocks", "layers"),
        *(Reshape(f"time_mix_{name}", (-1,)) for name in ("key", "value", "receptance")),
        Rename("^ln_out", "norm"),
        Rename("^head", "lm_head"),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    world = ChatFormat(
        system="User: hi\n\nAssistant: {content}",
        default_system="Hi. I am your assistant and I will provide expert full response in full "
        "details. Please feel free to ask any question and I will always answer it.",
        user="User: {content}\n\n",
        assistant="Assistant: {content}\n\n",
        reply="Assistant: ",
        stops=["\n\n"],
    )
    return {"rwkv_world": world}
