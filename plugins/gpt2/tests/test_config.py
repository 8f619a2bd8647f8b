import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_gpt2 import parse_config, quantization_map


def read(example="gpt2", without=(), **changes):
    file = resources.files("modelbay_gpt2") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read()
    assert (config.intermediate_size, config.kv_heads, config.rope) == (256, 4, None)
    assert (config.activation, config.attention_scale, config.tied) == ("gelu_tanh", 0.25, True)


def test_bigcode_shares_one_key_and_value_head_unless_told():
    assert (read("bigcode").kv_heads, read("bigcode", multi_query=False).kv_heads) == (1, 4)


def test_the_common_names_of_sizes():
    assert read(without=("n_embd", "n_head"), hidden_size=64, num_attention_heads=4) == read()


@pytest.mark.parametrize(("key", "value"), [("add_cross_attention", True), ("n_head", 5)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})


def test_gpt2s_head_keeps_16_bits():
    assert quantization_map(read()) == {"wpe": 16, "lm_head": 16}
    assert quantization_map(read("bigcode")) == {"wpe": 16}
