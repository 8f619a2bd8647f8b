"""EAGLE and EAGLE-3 draft heads for modelbay."""

from typing import TYPE_CHECKING

from modelbay.plugin import Checkpoint, Fuse, Ignore, ModelConfig, Rename, Rule, Settings, hookimpl
from modelbay_eagle.config import EagleConfig

if TYPE_CHECKING:
    from modelbay.layers import LanguageModel


@hookimpl
def parse_config(settings: Settings, checkpoint: Checkpoint, target: ModelConfig) -> EagleConfig:
    return EagleConfig.read(settings, checkpoint, target)


@hookimpl
def build_model(config: EagleConfig) -> "LanguageModel":
    from modelbay_eagle.model import Eagle, Eagle3

    return Eagle3(config) if config.third else Eagle(config)


@hookimpl
def parameter_map(config: EagleConfig) -> list[Rule]:
    return [
        Rename("^model", ""),
        Rename("^midlayer", "layers.0"),
        Ignore("d2t", because="the core reads it"),
        Ignore("t2d", because="only training needs it"),
        Ignore("rotary_emb", because="it follows from the config"),
        *(Ignore(name, because="it is a copy of the model's") for name in config.borrowed),
        Fuse("self_attn.qkv_proj", parts=("q_proj", "k_proj", "v_proj")),
        Fuse("gate_up_proj", parts=("gate_proj", "up_proj")),
    ]
