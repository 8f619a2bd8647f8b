import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Role, Settings
from modelbay_llava import parse_config, quantization_map


def read(example="llava", without=(), **changes):
    file = resources.files("modelbay_llava") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_absent_sizes_are_those_of_llama_7b_and_vit_l():
    config = read(text_config={}, without=("vision_config",))
    assert (config.layers, config.hidden_size, config.kv_heads) == (32, 4096, 32)
    assert (config.tower.width, config.tower.layers, config.tower.image_size) == (1024, 23, 336)


def test_mistral_brings_its_own_defaults():
    config = read(text_config={"model_type": "mistral"})
    assert (config.kv_heads, config.intermediate_size, config.window) == (8, 14336, 4096)


def test_the_flat_layout_is_pointed_to_the_hf_one():
    with pytest.raises(CheckpointError, match="-hf layout"):
        read(without=("text_config",), hidden_size=4096)


def test_the_tower_keeps_8_bits():
    assert quantization_map() == {Role.VISION: 8}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("vision_feature_select_strategy", "full"),
        ("vision_feature_layer", [-2, -1]),
        ("vision_feature_layer", 4),
        ("vision_config", {"model_type": "siglip_vision_model"}),
        ("text_config", {"model_type": "qwen2"}),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
