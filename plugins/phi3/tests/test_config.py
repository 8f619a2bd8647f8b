import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_phi3 import parse_config


def read(example="phi3", without=(), **changes):
    file = resources.files("modelbay_phi3") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values))


def test_defaults():
    config = read(without=("rope_scaling", "partial_rotary_factor", "tie_word_embeddings"))
    assert (config.rope.dims, config.rope.scaling) == (16, "default")
    assert (config.norm_eps, config.tied) == (1e-5, False)


@pytest.mark.parametrize(("stated", "keys"), [(20, 21), (None, None), (262144, None)])
def test_the_window_leaves_out_the_token_itself(stated, keys):
    assert read(sliding_window=stated).window == keys


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_each_name_of_longrope(name):
    rope = read(rope_scaling={"type": name, "short_factor": [1] * 6, "long_factor": [2] * 6}).rope
    assert (rope.scaling, rope.original_context, rope.dims) == ("longrope", 64, 12)
    assert rope.magnitude == pytest.approx(1.5**0.5)


def test_the_original_context_is_4096_by_default():
    assert read(without=("original_max_position_embeddings",)).rope.original_context == 4096


@pytest.mark.parametrize(
    ("key", "value"), [("attention_bias", True), ("mlp_bias", True), ("lm_head_bias", True)]
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
