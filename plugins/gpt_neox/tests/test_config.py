import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_gpt_neox import parse_config


def read(example="gpt_neox", without=(), **changes):
    file = resources.files("modelbay_gpt_neox") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("rotary_pct", "rotary_emb_base"))
    assert (config.rope.dims, config.rope.theta, config.activation) == (4, 1e4, "gelu")
    assert (config.parallel, config.attention_bias, config.tied) == (True, True, False)


def test_both_spellings_of_rope_agree():
    rope = {"rope_type": "default", "rope_theta": 5000, "partial_rotary_factor": 0.5}
    assert read(without=("rotary_pct", "rotary_emb_base"), rope_parameters=rope) == read()


@pytest.mark.parametrize(("key", "value"), [("rotary_pct", 0), ("hidden_act", "mish")])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
