"""MPNet for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Fuse, Ignore, Rename, Rule, Settings, Transpose, hookimpl
from modelbay_mpnet.config import MPNetConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> MPNetConfig:
    return MPNetConfig.read(settings)


@hookimpl
def build_model(config: MPNetConfig) -> "LanguageModel":
    from modelbay_mpnet.model import MPNet

    return MPNet(config)


@hookimpl
def parameter_map(config: MPNetConfig) -> list[Rule]:
    unused = ["lm_head", "qa_outputs", "pooler"] + ([] if config.reranks else ["classifier"])
    names = {
        "attention.attn": "attention",
        "attention.o": "attention.o_proj",
        "attention.LayerNorm": "attention_norm",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "output.LayerNorm": "mlp_norm",
        "encoder.layer": "layers",
        "encoder.relative_attention_bias.weight": "relative_bias",
        "embeddings.LayerNorm": "norm",
        "^embeddings": "",
        "classifier.dense": "pooler",
        "classifier.out_proj": "classifier",
    }
    return [
        Ignore("position_ids", because="they only count upward"),
        Rename("^mpnet", ""),
        *(Ignore(f"^{name}", because="it serves another task") for name in unused),
        *(Rename(old, new) for old, new in names.items()),
        Fuse("attention.qkv_proj", parts=("q", "k", "v")),
        Transpose("relative_bias"),
    ]
