import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_internlm2 import parse_config


def read(example="internlm2", without=(), **changes):
    file = resources.files("modelbay_internlm2") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("num_key_value_heads", "rope_scaling"))
    assert (config.attention_bias, config.kv_heads, config.norm_eps) == (True, 4, 1e-6)
    assert (config.rope.theta, config.rope.dims, config.tied) == (1e4, 16, False)


def test_the_bias_can_be_off():
    assert read(bias=False).attention_bias is False


@pytest.mark.parametrize(("key", "value"), [("hidden_act", "mish"), ("bias", "sometimes")])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
