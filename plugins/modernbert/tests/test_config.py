import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_modernbert import parse_config


def read(example="modernbert", **changes):
    file = resources.files("modelbay_modernbert") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_both_spellings_of_the_layers_and_their_ropes():
    old = read(global_attn_every_n_layers=2, global_rope_theta=500, local_rope_theta=70)
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    ropes = {kind: {"rope_theta": theta} for kind, theta in zip(kinds, (500, 70), strict=False)}
    assert read(layer_types=kinds, rope_parameters=ropes) == old
    assert (old.window, old.local_layers, old.local_rope.theta) == (9, (False, True, False), 70)


@pytest.mark.parametrize(
    ("key", "value"), [("classifier_pooling", "max"), ("layer_types", ["full_attention"])]
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
