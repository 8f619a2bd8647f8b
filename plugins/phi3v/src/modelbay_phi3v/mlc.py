"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings
from modelbay_phi3v.config import ARRANGEMENT

_RULES = (
    Rename("^model.embd", "model.embed_tokens"),
    Rename("^model.h", "model.layers"),
    Rename("ln", "input_layernorm"),
    Rename("mixer.out_proj", "self_attn.o_proj"),
    Rename("mixer", "self_attn"),
    Rename("img_projection.linear_1", "img_projection.0"),
    Rename("img_projection.linear_2", "img_projection.2"),
)


def read_mlc(settings: Settings) -> MlcImport:
    # MLC never keeps `sliding_window`. It dropped `rope_scaling` before August 2024, and still does
    # if that has no "type".
    missing = [] if "sliding_window" in settings.values else ["sliding_window"]
    missing += [] if "rope_scaling" in settings else ["rope_scaling"]
    config = {"embd_layer": ARRANGEMENT, **settings.values}  # MLC converts no other arrangement.
    return MlcImport(config=config, rules=_RULES, missing=missing)
