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
    return MlcImport(config=settings.values, rules=_RULES)
