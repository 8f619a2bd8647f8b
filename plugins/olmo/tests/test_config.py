import json
from importlib import resources

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_olmo import parse_config


def read(example="olmo3", **changes):
    file = resources.files("modelbay_olmo") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes))


def test_both_spellings_scale_only_the_full_layers():
    old, yarn = read(), {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 64}
    kinds = {"full_attention": yarn, "sliding_attention": {"rope_type": "default"}}
    nested = {kind: each | {"rope_theta": 5e5} for kind, each in kinds.items()}
    assert (old.rope.scaling, old.sliding_rope.scaling) == ("yarn", "default")
    assert read(rope_scaling=None, rope_theta=None, rope_parameters=nested) == old


def test_which_layers_slide():
    assert read(num_hidden_layers=5, layer_types=None).sliding_layers == (0, 1, 2, 4)
    assert read("olmo2").sliding_layers == ()


@pytest.mark.parametrize(("key", "value"), [("clip_qkv", 8), ("layer_types", ["full_attention"])])
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
