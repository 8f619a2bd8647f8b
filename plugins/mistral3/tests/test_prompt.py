import json

import pytest

import modelbay
from modelbay.testing import write_example

CONTROLS = [
    f"[{end}{name}]"
    for name in ("SYSTEM_PROMPT", "AVAILABLE_TOOLS", "INST", "TOOL_RESULTS")
    for end in ("", "/")
]
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add {x}."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "2"},
]


@pytest.mark.parametrize(
    ("more", "call"),
    [(["[ARGS]"], 'add[ARGS]{"x": 1}'), ([], '[{"name": "add", "arguments": {"x": 1}}]')],
)
def test_a_checkpoint_without_a_template_chats_in_mistrals_format(tmp_path, more, call):
    model = write_example("modelbay-mistral3", tmp_path / "model", "ministral3")
    size = len(json.loads((model / "tokenizer.json").read_text())["added_tokens"]) + 256
    names = enumerate([*CONTROLS, "</s>", "[TOOL_CALLS]", *more], size)
    added = {token: {"content": name, "special": True} for token, name in names}
    (model / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = modelbay.load_tokenizer(model)
    assert tokenizer.decode(tokenizer.apply_chat_template(CHAT, tools=[TOOL])) == (
        f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][AVAILABLE_TOOLS]{json.dumps([TOOL])}"
        f"[/AVAILABLE_TOOLS][INST]Add {{x}}.[/INST][TOOL_CALLS]{call}</s>"
        "[TOOL_RESULTS]2[/TOOL_RESULTS]"
    )
