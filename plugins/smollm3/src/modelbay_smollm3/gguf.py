"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Settings, unpair_rotary_rows

_ROTATES = "attention.rope_pattern"


def read_gguf(settings: Settings) -> GgufImport:
    pattern = settings.values.get(_ROTATES)
    config = {"no_rope_layers": [*map(int, pattern)]} if isinstance(pattern, list) else {}
    return GgufImport(keys={_ROTATES: None}, config=config, rules=unpair_rotary_rows(settings))
