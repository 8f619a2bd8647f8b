"""GGUF files, as llama.cpp's converter writes them."""

from modelbay.plugin import GgufImport, Settings, unpair_rotary_rows
from modelbay_mistral3.config import GROWTH

_ALL_DIMS, _GROWTH = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"


def read_gguf(settings: Settings) -> GgufImport:
    rope = {"rope_type": "default", **settings.section("rope_scaling").values}
    rope |= {"mscale": 1, "mscale_all_dim": settings.number(_ALL_DIMS, 0)}
    return GgufImport(
        keys={_ALL_DIMS: None, _GROWTH: None},
        config={"rope_scaling": rope | {GROWTH: settings.number(_GROWTH, 0)}},
        rules=unpair_rotary_rows(settings),
    )
