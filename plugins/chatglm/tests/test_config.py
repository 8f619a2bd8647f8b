import json
from importlib import resources
from types import SimpleNamespace

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_chatglm import parse_config


def read(example="chatglm", without=(), **changes):
    file = resources.files("modelbay_chatglm") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values), SimpleNamespace(settings=lambda name: Settings({})))


def test_defaults():
    config = read(without=("multi_query_attention", "kv_channels", "add_qkv_bias", "rope_ratio"))
    assert (config.kv_heads, config.head_dim, config.qkv_bias) == (4, 128, False)
    assert (config.rope.dims, config.rope.theta, config.rope.interleaved) == (64, 1e4, True)


def test_defaults_in_transformers_layout():
    config = read("glm")
    assert (config.rope.dims, config.rope.interleaved) == (16, True)
    assert (config.qkv_bias, config.linear_bias, config.norm_eps) == (True, False, 1.5625e-7)


@pytest.mark.parametrize(
    ("name", "ratio", "theta", "factor"),
    [
        ("THUDM/chatglm2-6b-32k", 16, 1e4, 16),
        ("./renamed", 16, 1e4, 16),
        ("/runs/ChatGLM2-6B/chatglm3-6b", 16, 16e4, 1),
        ("./renamed", 50, 50e4, 1),
        ("THUDM/glm-4-9b-chat", 500, 500e4, 1),
    ],
)
def test_only_chatglm2_divides_positions_by_rope_ratio(name, ratio, theta, factor):
    rope = read(_name_or_path=name, rope_ratio=ratio, padded_vocab_size=65024).rope
    assert (rope.theta, rope.factor) == (theta, factor)


def test_refuses_the_first_generation():
    with pytest.raises(CheckpointError, match="first-generation ChatGLM"):
        read(position_encoding_2d=True)


def test_quantization_bit_zero_is_unquantized():
    assert read(quantization_bit=0) == read()


@pytest.mark.parametrize(
    ("key", "value"),
    [("quantization_bit", 4), ("pre_seq_len", 128), ("vision_config", {}), ("kv_channels", 30)],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})


def test_a_ratio_is_not_applied_by_guess():
    with pytest.raises(CheckpointError, match=r"rope_ratio.*_name_or_path"):
        read(rope_ratio=4, padded_vocab_size=65024)
    assert read(rope_ratio=1, padded_vocab_size=65024).chatglm2 is None
