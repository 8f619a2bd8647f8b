import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_gpt_oss import parse_config


def read(example="gpt-oss", **changes):
    file = resources.files("modelbay_gpt_oss") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_the_defaults_are_those_of_the_published_models():
    config = read(num_hidden_layers=3, rope_scaling=None)
    assert config.windows == (20, None, 20)
    assert (config.rope.factor, config.rope.truncate, config.rope.theta) == (32, False, 1.5e5)


@pytest.mark.parametrize(
    ("key", "value"), [("num_experts_per_tok", 7), ("layer_types", ["full_attention"])]
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
