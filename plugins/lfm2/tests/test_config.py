import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_lfm2 import parse_config


def read(example="lfm2", **changes):
    file = resources.files("modelbay_lfm2") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"block_ff_dim": 6656}, 4608),
        ({"block_ff_dim": 10240, "intermediate_size": 1}, 6912),
        ({"block_ff_dim": None, "intermediate_size": 12288}, 8192),
        ({"block_ff_dim": 10752, "block_auto_adjust_ff_dim": False}, 10752),
        ({"block_ff_dim": 3072, "block_ffn_dim_multiplier": 1.3}, 2816),
    ],
)
def test_the_size_of_a_dense_mlp(changes, size):
    assert read(block_multiple_of=256, **changes).intermediate_size == size


def test_a_mixture_gives_the_size_itself():
    assert read("lfm2-moe").intermediate_size == 96


@pytest.mark.parametrize(
    ("changes", "layers"),
    [
        ({}, (1,)),
        ({"full_attn_idxs": None}, (0, 1)),
        ({"full_attn_idxs": []}, ()),
        ({"layer_types": ["full_attention", "conv"]}, (0,)),
    ],
)
def test_which_layers_attend(changes, layers):
    assert read(**changes).attention_layers == layers


def test_the_keys_of_the_first_releases():
    assert (read().tied, read().rope.theta) == (True, 1e6)
    old = read(tie_embedding=False, theta=5e5)
    assert (old.tied, old.rope.theta) == (False, 5e5)


def test_every_layer_may_have_experts():
    assert read("lfm2-moe", num_dense_layers=0).mixture.first_layer == 0


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", ["Lfm2BidirectionalModel"]),
        ("block_use_swiglu", False),
        ("is_causal", False),
        ("layer_types", ["conv", "sliding_attention"]),
        ("num_dense_layers", -1),
        ("num_experts_per_tok", 7),
        ("use_pos_enc", False),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read("lfm2-moe", **{key: value})
