import json
from importlib import resources
from types import SimpleNamespace

import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_gemma4 import parse_config

WHOLE = SimpleNamespace(lacks=lambda pattern: False)


def read(example="gemma4-moe", **changes):
    file = resources.files("modelbay_gemma4") / "examples" / example / "config.json"
    return parse_config(Settings(json.loads(file.read_text()) | changes), WHOLE)


def test_both_spellings_of_the_full_layers_heads():
    own = {"01": {"head_dim": 32, "num_key_value_heads": 1}}
    assert (
        read(global_head_dim=None, num_global_key_value_heads=None, per_layer_config=own) == read()
    )
    assert [(each.head_dim, each.kv_heads) for each in read().each_layer] == [(16, 2), (32, 1)]


def test_a_shared_layer_reads_the_last_of_its_own_kind():
    config = read(num_hidden_layers=12, layer_types=None, num_kv_shared_layers=4)
    assert [each.reads for each in config.each_layer] == [None] * 8 + [7, 7, 7, 5]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_kv_shared_layers", 1),
        ("top_k_experts", 7),
        ("use_bidirectional_attention", "all"),
        ("per_layer_config", {"1": {"sliding_window": 4}}),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
