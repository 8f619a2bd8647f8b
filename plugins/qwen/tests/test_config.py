import json
from importlib import resources
from types import SimpleNamespace

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_qwen import parse_config

WHOLE = SimpleNamespace(lacks=lambda pattern: False)


def read(example="qwen2", without=(), **changes):
    file = resources.files("modelbay_qwen") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values), WHOLE)


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({}, (None, 20, 20, 20)),
        ({"max_window_layers": 0}, (20, 20, 20, 20)),
        ({"use_sliding_window": False}, (None,) * 4),
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, (20, None, 20, None)),
        ({"model_type": "qwen2_moe", "max_window_layers": 2}, (20, None, None, None)),
        ({"model_type": "qwen3_moe"}, (20,) * 4),
    ],
)
def test_windows(changes, windows):
    assert read(num_hidden_layers=4, **changes).windows == windows


@pytest.mark.parametrize(
    ("kind", "head_dim", "bias", "norms"),
    [("qwen2", 16, True, False), ("qwen3", 128, False, True), ("qwen3_moe", 16, False, True)],
)
def test_defaults(kind, head_dim, bias, norms):
    config = read(model_type=kind)
    assert (config.head_dim, config.qkv_bias, config.head_norms) == (head_dim, bias, norms)


def test_which_layers_have_experts():
    config = read("qwen2-moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert config.mixture.layers == (1, 5)


def test_the_expert_count_of_transformers_5():
    assert read("qwen3-moe", without=("num_experts",), num_local_experts=5).mixture.count == 5


def test_refuses_more_experts_than_there_are():
    with pytest.raises(CheckpointError, match="num_experts_per_tok"):
        read("qwen2-moe", num_experts_per_tok=7)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("layer_types", ["full_attention"]),
        ("layer_types", ["linear_attention", "linear_attention"]),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})


@pytest.mark.parametrize(
    ("size", "local", "original", "context"),
    [(262144, 8192, 262144, 262144), (8192, 1024, 4096, 4096), (8192, 6144, 0, 4096)],
)
def test_the_context_ends_where_dual_chunk_attention_would_begin(size, local, original, context):
    dual = {"chunk_size": size, "local_size": local, "original_max_position_embeddings": original}
    config = read(max_position_embeddings=1010000, dual_chunk_attention_config=dual)
    assert config.context_length == context
    with pytest.raises(CheckpointError, match="dual_chunk_attention_config"):
        read(dual_chunk_attention_config=dual, rope_scaling={"type": "yarn", "factor": 4})
