"""Folders that MLC-LLM converted."""

from modelbay.plugin import MlcImport, Rename, Settings

_RULES = (
    Rename("^transformer.embd", "model.embed_tokens"),
    Rename("^transformer.h", "model.layers"),
    Rename("ln", "input_layernorm"),
    Rename("mixer.out_proj", "self_attn.o_proj"),
    Rename("mixer", "self_attn"),
    Rename("^transformer", "model"),
)


def read_mlc(settings: Settings) -> MlcImport:
    # MLC never keeps `sliding_window`. It dropped `rope_scaling` before August 2024, and still does
    # if that has no "type".
    missing = [] if "sliding_window" in settings.values else ["sliding_window"]
    missing += [] if "rope_scaling" in settings else ["rope_scaling"]
    return MlcImport(config=settings.values, rules=_RULES, missing=missing)
