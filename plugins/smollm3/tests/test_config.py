import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_smollm3 import parse_config


def read(example="smollm3", **changes):
    file = resources.files("modelbay_smollm3") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_every_fourth_layer_has_no_rope_by_default():
    config = read(num_hidden_layers=8, no_rope_layers=None)
    assert config.rotates == (True, True, True, False) * 2


def test_only_layers_without_rope_slide():
    assert read().windows == (None, 20)
    assert read(use_sliding_window=False).windows == (None, None)


@pytest.mark.parametrize(
    ("key", "value"), [("no_rope_layers", [1]), ("layer_types", ["full_attention", "mamba"])]
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
