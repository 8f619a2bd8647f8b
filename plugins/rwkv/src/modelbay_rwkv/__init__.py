"""RWKV-4 for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Rename, Reshape, Rule, Settings, hookimpl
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
