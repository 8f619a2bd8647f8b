import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_nomic_bert import parse_config


def read(example="nomic-bert", **changes):
    file = resources.files("modelbay_nomic_bert") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_older_configs_have_only_gpt2s_names():
    newer = ("hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size")
    assert read(**dict.fromkeys(newer), n_embd=64, n_head=2, n_layer=2, n_inner=96) == read()


def test_a_scaled_rope_ends_the_context_where_it_is_still_plain():
    assert read(n_positions=8192).context_length == 8192
    assert read(n_positions=8192, rotary_scaling_factor=2).context_length == 2048


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("prenorm", True),
        ("moe_every_n_layers", 2),
        ("activation_function", "gelu"),
        ("mlp_fc2_bias", True),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
