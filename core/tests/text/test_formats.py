"""Chat formats by name, from a file, and as a converted folder saves them."""

import shutil

import pytest

import modelbay
from modelbay.cli import main
from modelbay.plugin import ChatFormat
from modelbay.text.formats import CORE_FORMATS

CHAT = [
    {"role": role, "content": text}
    for role, text in [("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")]
]
CHATML = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"
    "B<|im_end|>\n<|im_start|>user\nC<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def prompt(folder, name, chat=CHAT):
    tokenizer = modelbay.load_tokenizer(folder, conv_template=name and str(name))
    return tokenizer.apply_chat_template(chat, tokenize=False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("LM", "<s>SABC"),
        ("chatml", CHATML),
        ("llama-2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST] "),
        ("mistral_default", "<s>[INST] SA [/INST] B [INST] C [/INST]"),
        ("phi-2", "SInstruct: A\nOutput: B\nInstruct: C\nOutput:"),  # Another plugin's.
    ],
)
def test_a_name_gives_the_prompt_that_mlc_gives(folder, name, expected):
    assert prompt(folder, name) == expected


def test_a_chat_without_a_system_message_gets_the_formats_own(folder):
    assert "system\nA conversation between" in prompt(folder, "chatml", CHAT[1:2])
    assert prompt(folder, "chatml_nosystem", CHAT[1:2]).startswith("<|im_start|>user")


def test_a_message_is_not_searched_for_fields(folder):
    chat = [{"role": "user", "content": "{role} {content} \\1"}]
    assert prompt(folder, "LM", chat) == "<s>{role} {content} \\1"


def test_earlier_reasoning_is_dropped(folder):
    chat = [*CHAT[:2], {"role": "assistant", "content": "<think>Hm</think>\n\nB"}, CHAT[3]]
    assert prompt(folder, "qwen3", chat) == CHATML
    assert "Hm" in prompt(folder, "qwen2", chat)


def test_a_role_that_a_format_lacks_is_refused(folder):
    with pytest.raises(modelbay.RequestError, match="no role 'narrator'"):
        prompt(folder, "llama-2", [{"role": "narrator", "content": "A"}])


def test_an_unknown_name_lists_those_of_every_plugin(folder):
    with pytest.raises(modelbay.RequestError, match=r"chatml.*gemma_instruction.*llama-3, .*qwen3"):
        prompt(folder, "nonesuch")


def test_a_jinja_file(folder, tmp_path):
    (file := tmp_path / "mine.jinja").write_text("{{ messages[-1].content }}!", "utf-16")
    assert prompt(folder, file) == "C!"


def test_a_reply_ends_at_a_stop_that_is_no_token(folder, engine, monkeypatch):
    def reply(engine):
        options = {"messages": CHAT, "max_tokens": 8, "logit_bias": {ord("x"): 100}}
        return engine.chat.completions.create(**options).choices[0]

    assert reply(engine).message.content == "x" * 8
    monkeypatch.setitem(CORE_FORMATS, "mine", ChatFormat(stops=["xxx"]))
    with modelbay.Engine(folder, quantization="q8", conv_template="mine") as other:
        assert (reply(other).message.content, reply(other).finish_reason) == ("", "stop")


@pytest.mark.parametrize("given", ["name", "file", "own file"])
def test_a_converted_folder_keeps_its_template(folder, tmp_path, given):
    file = folder / "chat_template.jinja" if given == "own file" else tmp_path / "mine.jinja"
    file.write_text("<s>SABC")
    flags = {"name": ["--conv-template", "LM"], "file": ["--conv-template", str(file)]}
    out = tmp_path / "out"
    arguments = ["gen_config", str(folder), "-q", "q8", "-o", str(out), *flags.get(given, [])]
    main(arguments, standalone_mode=False)
    file.unlink()
    assert prompt(out, None) == "<s>SABC"
    assert prompt(out, "chatml") == CHATML
