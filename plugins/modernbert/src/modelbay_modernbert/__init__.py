"""ModernBERT for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Ignore, Rename, Rule, Settings, hookimpl
from modelbay_modernbert.config import ModernBertConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> ModernBertConfig:
    return ModernBertConfig.read(settings)


@hookimpl
def build_model(config: ModernBertConfig) -> "LanguageModel":
    from modelbay_modernbert.model import ModernBert

    return ModernBert(config)


@hookimpl
def default_quantization() -> str:
    # A few tokens of a text get huge activations, and 8-bit rounding can change which ones.
    return "q0f16"


@hookimpl
def parameter_map(config: ModernBertConfig) -> list[Rule]:
    unused = ["decoder"] + ([] if config.reranks else ["head", "classifier"])
    names = {
        "^embeddings": "",
        "attn.Wqkv": "attn.qkv_proj",
        "attn.Wo": "attn.o_proj",
        "mlp.Wi": "mlp.gate_up_proj",
        "mlp.Wo": "mlp.down_proj",
        "head.dense": "head_dense",
        "head.norm": "head_norm",
    }
    return [
        Rename("^model", ""),
        *(Ignore(f"^{name}", because="it serves another task") for name in unused),
        *(Rename(old, new) for old, new in names.items()),
    ]
