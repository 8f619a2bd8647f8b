import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_mixtral import parse_config


def read(example="mixtral", without=(), **changes):
    file = resources.files("modelbay_mixtral") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("num_local_experts", "sliding_window"))
    assert (config.experts, config.chosen_experts, config.window) == (8, 2, None)
    assert (config.rope.theta, config.norm_eps) == (1e6, 1e-5)


@pytest.mark.parametrize(("key", "value"), [("num_experts_per_tok", 5)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
