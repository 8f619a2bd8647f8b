"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Settings, unpair_rotary_rows
from modelbay_mistral3.config import SCALING_BETA

_YARN_MULTIPLIER, _TEMPERATURE = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"


def read_gguf(settings: Settings) -> GgufImport:
    rope = {"rope_type": "default", **settings.section("rope_scaling").values}
    rope |= {"mscale": 1, "mscale_all_dim": settings.number(_YARN_MULTIPLIER, 0)}
    return GgufImport(
        keys={_YARN_MULTIPLIER: None, _TEMPERATURE: None},
        config={"rope_scaling": rope | {SCALING_BETA: settings.number(_TEMPERATURE, 0)}},
        rules=unpair_rotary_rows(settings),
    )
