import json

import pytest

import modelbay
from modelbay.testing import write_example

FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
CALL = {"function": {"name": "weather", "arguments": '{"city": "上海"}'}}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return modelbay.load_tokenizer(
        write_example("modelbay-internlm2", tmp_path_factory.mktemp("model"))
    )


def test_a_plain_chat_is_the_templates(tokenizer):
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert prompt == "<s><|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_tools_calls_and_results(tokenizer):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Warm?"},
        {"role": "assistant", "content": "Checking.", "tool_calls": [CALL]},
        {"role": "tool", "content": "22"},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    assert tokenizer.apply_chat_template(messages, tools, tokenize=False) == (
        "<s><|im_start|>system\nBe brief.<|im_end|>\n"
        f"<|im_start|>system name=<|plugin|>\n{json.dumps([FUNCTION], indent=4)}\n<|im_end|>\n"
        "<|im_start|>user\nWarm?<|im_end|>\n"
        "<|im_start|>assistant\nChecking.<|action_start|><|plugin|>\n"
        '{"name": "weather", "parameters": {"city": "上海"}}<|action_end|><|im_end|>\n'
        "<|im_start|>environment name=<|plugin|>\n22<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
