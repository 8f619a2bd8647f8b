import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_rwkv import parse_config


def read(example="rwkv", without=(), **changes):
    file = resources.files("modelbay_rwkv") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("attention_hidden_size", "context_length"))
    assert (config.attention_size, config.intermediate_size) == (64, 256)
    assert (config.context_length, config.kv_heads, config.rope) == (1024, 0, None)


@pytest.mark.parametrize(("key", "value"), [("head_size", 64)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})


@pytest.mark.parametrize(
    ("key", "value"), [("attn", {"layers": [1]}), ("head_dim", 48), ("value_dim", [64, 128])]
)
def test_refuses_the_variants_of_the_seventh_by_name(key, value):
    values = {"model_type": "rwkv7", "hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 320}
    with pytest.raises(CheckpointError, match=key):
        parse_config(Settings(values | {key: value}))
