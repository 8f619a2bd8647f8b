import numpy as np
import pytest

from modelbay import CheckpointError
from modelbay.plugin import Settings, read_rope

ORIGINAL = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1 + n / 9 for n in range(16)], "long_factor": list(range(2, 18))}
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
    {"rope_type": "longrope", **FACTORS, **ORIGINAL},
]


def read(**values):
    return read_rope(Settings(values), head_dim=32, context_length=256)


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_angles_match_transformers_in_both_spellings(scaling):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = scaling | {"rope_theta": 5000.0}
    rope = read(rope_parameters=parameters)
    old = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    assert read(rope_theta=5000, rope_scaling=old) == rope
    config = LlamaConfig(head_dim=32, max_position_embeddings=256, rope_parameters=parameters)
    for length in (64, 65, 400):
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config, seq_len=length)
        turn = frequencies.double().numpy() * (length - 1)
        expected = np.concatenate([np.cos(turn), np.sin(turn)]) * magnitude
        got = rope.angles(np.array([length - 1]), np.array([length]))[0]
        np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"rope_scaling": {"type": "spiral"}}, '"spiral", but the supported values'),
        ({"rope_scaling": {"factor": 2}}, 'has factor but no "rope_type"'),
        ({"rope_scaling": {"type": "linear"}}, 'has no "factor"'),
        ({"rope_scaling": {"type": "su", **FACTORS, "long_factor": [1]}}, "16 numbers"),
        ({"rope_theta": 0}, "above 0"),
        ({"partial_rotary_factor": 0.1}, "even number"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(values, message):
    with pytest.raises(CheckpointError, match=message):
        read(**values)


def test_yarns_attn_factor_scales_the_magnitude():
    """DeepSeek-R1-0528-Qwen3-8B's value, which cancels the gain of its factor."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419, **ORIGINAL}
    assert read(rope_scaling=yarn).magnitude == pytest.approx(1)


@pytest.mark.parametrize("key", ["llama_4_scaling_beta", "alpha", "extrapolation_factor"])
def test_a_key_that_is_not_applied_is_refused(key):
    with pytest.raises(CheckpointError, match=key):
        read(rope_scaling={"rope_type": "yarn", "factor": 4.0, key: 0.1})
