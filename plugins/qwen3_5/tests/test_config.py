import json
from importlib import resources
from types import SimpleNamespace

import attrs
import pytest

from modelbay.plugin import CheckpointError, Rope, Settings
from modelbay_qwen3_5 import parse_config

WHOLE = SimpleNamespace(lacks=lambda pattern: False)


def values_of(example):
    file = resources.files("modelbay_qwen3_5") / "examples" / example / "config.json"
    return json.loads(file.read_text())


def read(example="qwen3-next", **changes):
    return parse_config(Settings(values_of(example) | changes), WHOLE)


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({"full_attention_interval": None}, (3, 7)),
        ({"full_attention_interval": 3}, (2, 5)),
        ({"layer_types": ["full_attention", *["linear_attention"] * 7]}, (0,)),
    ],
)
def test_which_layers_attend(changes, layers):
    assert read(num_hidden_layers=8, **changes).attention_layers == layers


def test_which_layers_have_experts():
    config = read(num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert config.mixture.layers == (1, 5)
    assert read(num_experts=0).mixture is None


def test_the_text_model_is_the_same_alone_and_beside_a_tower():
    text = values_of("qwen3.5")["text_config"] | {"tie_word_embeddings": True}
    assert parse_config(Settings(text), WHOLE) == attrs.evolve(read("qwen3.5"), tower=None)
    inside = {"model_type": "qwen3_5_moe", "text_config": values_of("qwen3.5-moe")}
    assert parse_config(Settings(inside), WHOLE) == read("qwen3.5-moe")


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
def test_three_axes_share_a_partial_rope(key):
    rope = {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "rope_theta": 1e7}
    assert read("qwen3.5-moe", **{key: rope}).rope == Rope(dims=8, theta=1e7, axes=(0, 1, 2, 0))
    yarn = rope | {"rope_type": "yarn", "factor": 4}
    assert read("qwen3.5-moe", **{key: yarn}).rope.factor == 4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_output_gate", False),
        ("decoder_sparse_step", 2),
        ("dual_chunk_attention_config", {"chunk_size": 64}),
        ("is_causal", False),
        ("layer_types", ["sliding_attention", "linear_attention"]),
        ("linear_num_key_heads", 2),
        ("mlp_only_layers", [0]),
        ("norm_topk_prob", False),
        ("num_experts_per_tok", 7),
        ("output_gate_type", "sigmoid"),
        ("use_sliding_window", True),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read("qwen3.5-moe", **{key: value})
