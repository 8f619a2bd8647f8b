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
    """MLC keeps no preprocessor_config.json, and runs every such model in this one way."""
    fixed = {"embd_layer": ARRANGEMENT, "num_crops": 16}
    return MlcImport(config={**fixed, **settings.values}, rules=_RULES)
