import json
from importlib import resources
from types import SimpleNamespace

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_mistral3 import parse_config

WHOLE = SimpleNamespace(lacks=lambda pattern: False)


def read(example="ministral3", **changes):
    file = resources.files("modelbay_mistral3") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes), WHOLE)


def test_the_text_model_of_mistral_small():
    config = read("mistral3")
    assert (config.query_growth, config.window, config.rope.theta) == (0, None, 1e9)


def test_ministral_has_yarn_by_default():
    config = read(rope_parameters=None)
    assert (config.rope.factor, config.rope.magnitude, config.query_growth) == (16, 1, 0.1)


@pytest.mark.parametrize(("key", "value"), [("is_causal", False), ("sliding_window", 0)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
