import pytest

from modelbay.plugin import CheckpointError, Settings
from modelbay_llama.config import LlamaConfig

SIZES = {
    "hidden_size": 5120,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 2,
    "vocab_size": 100,
}


def read(model_type, **values):
    return LlamaConfig.read(Settings({"model_type": model_type, **SIZES, **values}))


def test_absent_keys_take_each_types_own_defaults():
    llama, mistral = read("llama"), read("mistral")
    assert (llama.kv_heads, llama.window, llama.context_length, llama.tied) == (
        32,
        None,
        2048,
        False,
    )
    assert (mistral.kv_heads, mistral.window, mistral.context_length) == (8, 4096, 131072)
    assert read("mistral", sliding_window=None).window is None


def test_an_explicit_head_dim_reaches_rope():
    assert (read("mistral").rope.dims, read("mistral", head_dim=128).rope.dims) == (160, 128)


@pytest.mark.parametrize(
    "values", [{"rope_interleaved": True}, {"layer_types": ["full_attention", "sliding_attention"]}]
)
def test_other_maths_is_refused_by_name(values):
    with pytest.raises(CheckpointError, match=next(iter(values))):
        read("mistral", sliding_window=8, **values)
