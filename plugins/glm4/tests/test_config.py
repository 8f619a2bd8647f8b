import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_glm4 import parse_config


def read(example="glm4-moe", **changes):
    file = resources.files("modelbay_glm4") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_only_the_dense_model_pairs_neighbours_in_its_rope():
    assert (read("glm4").rope.interleaved, read().rope.interleaved) == (True, False)
    assert read().rope.dims == 8


def test_which_layers_have_experts():
    assert read().sparse_layers == (1,)
    assert read(mlp_layer_types=["sparse", "dense"]).sparse_layers == (0,)


@pytest.mark.parametrize(
    ("key", "value"),
    [("mlp_layer_types", ["dense"]), ("num_experts_per_tok", 7), ("scoring_func", "softmax")],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
