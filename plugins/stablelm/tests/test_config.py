import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_stablelm import parse_config


def read(example="stablelm", without=(), **changes):
    file = resources.files("modelbay_stablelm") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("use_qkv_bias", "qk_layernorm", "use_parallel_residual"))
    assert (config.qkv_bias, config.head_norms, config.parallel) == (False, False, False)
    assert (config.rope.dims, config.norm_eps) == (4, 1e-5)


@pytest.mark.parametrize(("key", "value"), [("partial_rotary_factor", 2)])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
