"""Nomic Embed for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Fuse, Ignore, Rename, Rule, Settings, hookimpl
from modelbay_nomic_bert.config import NomicBertConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> NomicBertConfig:
    return NomicBertConfig.read(settings)


@hookimpl
def build_model(config: NomicBertConfig) -> "LanguageModel":
    from modelbay_nomic_bert.model import NomicBert

    return NomicBert(config)


@hookimpl
def parameter_map() -> list[Rule]:
    names = {
        "encoder.layers": "layers",
        "token_type_embeddings.weight": "token_type_embeddings",
        "^embeddings": "",
        "attn.Wqkv": "attn.qkv_proj",
        "attn.out_proj": "attn.o_proj",
        "mlp.fc2": "mlp.down_proj",
    }
    return [
        Rename("^bert", ""),
        Rename("^nomic_bert", ""),
        *(
            Ignore(f"^{name}", because="it serves another task")
            for name in ("cls", "pooler", "classifier")
        ),
        Ignore("rotary_emb.inv_freq", because="the config determines it"),
        *(Rename(old, new) for old, new in names.items()),
        Fuse("mlp.gate_up_proj", parts=("fc12", "fc11")),
    ]
