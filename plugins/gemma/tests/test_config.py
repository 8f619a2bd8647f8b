import json
from importlib import resources
from types import SimpleNamespace

import attrs
import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_gemma import parse_config

WHOLE = SimpleNamespace(lacks=lambda pattern: False)


def read(example="gemma2", without=(), **changes):
    file = resources.files("modelbay_gemma") / "examples" / example / "config.json"
    values = json.loads(file.read_text()) | changes
    values = {key: value for key, value in values.items() if key not in without}
    return parse_config(Settings(values), WHOLE)


def test_gemma_1_means_the_tanh_form_of_gelu():
    config = read("gemma")
    assert (config.activation, config.tied, config.logit_softcap) == ("gelu_tanh", True, None)


def test_an_absent_softcap_takes_the_default_and_null_is_off():
    config = read(without=("attn_logit_softcapping",), final_logit_softcapping=None)
    assert (config.attention_softcap, config.logit_softcap) == (50, None)


def test_a_multimodal_config_leaves_out_the_defaults():
    text = {"num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    config = read("gemma3", text_config=text)
    assert (config.heads, config.head_dim, config.vocab_size) == (8, 256, 262208)
    assert config.local_layers == (True,) * 5 + (False, True)
    assert (config.rope.theta, config.rope.factor) == (1e6, 8)
    assert (config.local_rope.theta, config.local_rope.scaling) == (1e4, "default")


def test_both_spellings_of_gemma_3_agree():
    old = read(
        model_type="gemma3_text",
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        sliding_window_pattern=2,
        rope_theta=20000,
        rope_local_base_freq=500,
        rope_scaling={"rope_type": "linear", "factor": 8},
    )
    assert old == attrs.evolve(read("gemma3"), tower=None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_bidirectional_attention", True),
        ("layer_types", ["chunked_attention", "chunked_attention"]),
    ],
)
def test_refuses_by_name(key, value):
    with pytest.raises(CheckpointError, match=key):
        read(**{key: value})
