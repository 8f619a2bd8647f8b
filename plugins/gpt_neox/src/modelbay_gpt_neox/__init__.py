"""GPT-NeoX and Pythia for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import (
    ChatFormat,
    GgufImport,
    Ignore,
    MlcImport,
    Regroup,
    Rename,
    Rule,
    Settings,
    hookimpl,
)
from modelbay_gpt_neox.config import NeoXConfig
from modelbay_gpt_neox.formats import FORMATS
from modelbay_gpt_neox.mlc import read_mlc

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> NeoXConfig:
    return NeoXConfig.read(settings)


@hookimpl
def build_model(config: NeoXConfig) -> "LanguageModel":
    from modelbay_gpt_neox.model import NeoX

    return NeoX(config)


@hookimpl
def parameter_map(config: NeoXConfig) -> list[Rule]:
    return [
        Ignore("attention.bias", because="it is the causal mask"),
        Ignore("attention.masked_bias", because="it is the causal mask"),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
        Rename("^gpt_neox", ""),
        Rename("^embed_in", "embed_tokens"),
        # The rows go q, k, v for each head.
        Regroup("query_key_value", rows=[config.head_dim] * 3),
        Rename("query_key_value", "qkv_proj"),
        Rename("dense", "o_proj"),
        Rename("dense_h_to_4h", "fc1"),
        Rename("dense_4h_to_h", "fc2"),
        Rename("^final_layer_norm", "norm"),
        Rename("^embed_out", "lm_head"),
    ]


@hookimpl
def chat_formats() -> dict[str, ChatFormat]:
    return FORMATS


@hookimpl
def import_gguf() -> GgufImport:
    names = {"self_attn": "attention", "up_proj": "fc1", "down_proj": "fc2", "^model": ""}
    return GgufImport(
        keys={"use_parallel_residual": "use_parallel_residual"},
        rules=[Rename(*pair) for pair in names.items()],
    )


@hookimpl
def import_mlc(settings: Settings) -> MlcImport:
    return read_mlc(settings)
