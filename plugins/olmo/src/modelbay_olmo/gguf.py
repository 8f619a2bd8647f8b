"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Rename, Settings
from modelbay_olmo.config import FULL, SLIDING

_SLIDES, _SLIDING_THETA = "attention.sliding_window_pattern", "rope.freq_base_swa"
_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def read_gguf(settings: Settings) -> GgufImport:
    config: dict[str, object] = {}
    if isinstance(slides := settings.values.get(_SLIDES), list):
        config["layer_types"] = [SLIDING if each else FULL for each in slides]
    if _SLIDING_THETA in settings:
        sliding = {"rope_theta": settings.positive(_SLIDING_THETA)}
        config["rope_parameters"] = {SLIDING: sliding}
    rules = [Rename(*pair) for pair in _NAMES.items()]
    return GgufImport(keys={_SLIDES: None, _SLIDING_THETA: None}, config=config, rules=rules)
