import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_granite import parse_config


def read(example="granite-hybrid", **changes):
    file = resources.files("modelbay_granite") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("kinds", [["mamba", "attention"], ["linear_attention", "full_attention"]])
def test_both_spellings_of_the_layers(kinds):
    assert read(layer_types=kinds).mamba.layers == (0,)


def test_a_hybrid_may_have_no_routed_experts():
    config = read(num_local_experts=0)
    assert (config.mixture, config.mlp_size) == (None, 64)


@pytest.mark.parametrize("most", [float("inf"), {"__float__": "Infinity"}])
def test_both_spellings_of_no_limit_on_the_step(most):
    assert read(time_step_limit=[0.0, most]) == read()


@pytest.mark.parametrize(
    ("key", "value"),
    [("num_experts_per_tok", 7), ("position_embedding_type", "alibi"), ("time_step_limit", [1, 0])],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
