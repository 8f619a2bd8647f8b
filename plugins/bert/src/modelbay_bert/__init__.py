"""BERT, RoBERTa and XLM-RoBERTa for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Fuse, Ignore, Rename, Rule, Settings, hookimpl
from modelbay_bert.config import BertConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings) -> BertConfig:
    return BertConfig.read(settings)


@hookimpl
def build_model(config: BertConfig) -> "LanguageModel":
    from modelbay_bert.model import Bert

    return Bert(config)


@hookimpl
def parameter_map(config: BertConfig) -> list[Rule]:
    unused = ["cls", "lm_head", "qa_outputs"] + ([] if config.reranks else ["classifier"])
    if config.first_position or not config.reranks:
        unused.append("pooler")
    names = {
        "attention.self": "attention",
        "attention.output.dense": "attention.o_proj",
        "attention.output.LayerNorm": "attention_norm",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "output.LayerNorm": "mlp_norm",
        "encoder.layer": "layers",
        "embeddings.LayerNorm": "norm",
        "token_type_embeddings.weight": "token_type_embeddings",
        "^embeddings": "",
        "pooler.dense": "pooler",
        # RoBERTa's `classifier.dense` plays the part of BERT's pooler.
        "classifier.dense": "pooler",
        "classifier.out_proj": "classifier",
    }
    return [
        *(
            Ignore(name, because="they only count upward")
            for name in ("position_ids", "token_type_ids")
        ),
        Rename("^bert", ""),
        Rename("^roberta", ""),
        *(Ignore(f"^{name}", because="it serves another task") for name in unused),
        Rename("gamma", "weight"),
        Rename("beta", "bias"),
        *(Rename(old, new) for old, new in names.items()),
        Fuse("attention.qkv_proj", parts=("query", "key", "value")),
    ]
