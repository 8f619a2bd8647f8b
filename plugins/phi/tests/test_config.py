import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_phi import parse_config


def read(example="phi", without=(), **changes):
    file = resources.files("modelbay_phi") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("qk_layernorm", "num_key_value_heads"))
    assert (config.rope.dims, config.kv_heads, config.head_norms) == (8, 4, False)
    assert (config.activation, config.norm_eps, config.tied) == ("gelu_tanh", 1e-5, False)


@pytest.mark.parametrize(("key", "value"), [("n_embd", 2560)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
