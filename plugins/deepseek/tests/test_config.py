import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_deepseek import parse_config


def read(example="deepseek-v3", **changes):
    file = resources.files("modelbay_deepseek") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_yarn_scales_the_scores_twice_over():
    assert read(rope_scaling=None).latent.scale == 24**-0.5
    assert read().latent.scale == pytest.approx(24**-0.5 * (1 + 0.0707 * 2.0794415) ** 2)


def test_greedy_routing_knows_no_groups():
    assert read("deepseek-v2").routing.groups == 4
    assert read("deepseek-v2", topk_method="greedy").routing.groups == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_bias", True),
        ("first_k_dense_replace", -1),
        ("moe_layer_freq", 2),
        ("n_group", 5),
        ("num_experts_per_tok", 7),
        ("scoring_func", "tanh"),
        ("topk_group", 5),
        ("topk_method", "greedy"),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
