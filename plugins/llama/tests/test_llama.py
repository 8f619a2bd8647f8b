import pytest

from modelbay.plugin import CheckpointError, RequestError, Settings, ToolSyntax
from modelbay_llama.config import LlamaConfig
from modelbay_llama.tools import tool_syntax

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


@pytest.mark.parametrize(
    ("written", "syntax"),
    [
        ('[TOOL_CALLS] [{"name": "f"}]', ToolSyntax(start="[TOOL_CALLS] ", end="", form="array")),
        ('[TOOL_CALLS][{"name": "f"}]', ToolSyntax(start="[TOOL_CALLS]", end="", form="array")),
        (
            '{"name": "f", "parameters": {"x": 1}}',
            ToolSyntax(start="", end="", arguments_key="parameters", separator=None),
        ),
        ("no call at all", ToolSyntax()),
    ],
)
def test_the_tool_syntax_is_the_templates_own(written, syntax):
    assert tool_syntax(lambda messages, tools: written) == syntax


def test_a_template_that_refuses_tool_turns_gets_the_default():
    def refuse(messages, tools):
        raise RequestError("Roles must alternate")

    assert tool_syntax(refuse) == ToolSyntax()
