import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_nemotron_h import parse_config


def read(example="nemotron-h", **changes):
    file = resources.files("modelbay_nemotron_h") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "kinds",
    [["mamba", "mlp", "attention", "moe"], ["linear_attention", "mlp", "full_attention", "moe"]],
)
def test_every_spelling_of_the_layers(kinds):
    assert read(hybrid_override_pattern=None, layers_block_type=kinds) == read()


def test_the_keys_of_the_first_releases():
    config = read(head_dim=None, attention_head_dim=8, mamba_n_groups=4, mamba_d_conv=3)
    assert (config.head_dim, config.mamba.groups, config.mamba.conv_size) == (8, 4, 3)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hybrid_override_pattern", "MX"),
        ("layers_block_type", ["conv"]),
        ("num_experts_per_tok", 7),
        ("sliding_window", 20),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
