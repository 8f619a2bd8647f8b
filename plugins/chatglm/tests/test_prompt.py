"""The prompts, over tiny tokenizers in the two published formats."""

import base64
import io
import json
from importlib import resources

import pytest
import sentencepiece

import modelbay

GLM4_TOKENS = [
    "<|endoftext|>",
    "[gMASK]",
    "<sop>",
    "<|system|>",
    "<|user|>",
    "<|assistant|>",
    "<|observation|>",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Who was Aesop?"},
    {"role": "assistant", "content": "A writer."},
    {"role": "user", "content": "Say <|user|>"},
]


def load(folder, model, name, **tokenizer_settings):
    example = resources.files("modelbay_chatglm") / "examples" / "chatglm" / "config.json"
    config = json.loads(example.read_text()) | {"_name_or_path": name, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_settings))
    (folder / "tokenizer.model").write_bytes(model)
    return modelbay.load_tokenizer(folder)


@pytest.fixture(scope="module")
def pieces():
    """280 pieces, so the control tokens are 280 to 288."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["who was aesop a writer"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=280,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def load_glm4(folder, **settings):
    ranks = b"".join(b"%s %d\n" % (base64.b64encode(bytes([n])), n) for n in range(256))
    added = {256 + n: {"content": name, "special": True} for n, name in enumerate(GLM4_TOKENS)}
    return load(folder, ranks, "glm-4", added_tokens_decoder=added, **settings)


def test_chatglm3_encodes_each_piece_alone_and_passes_over_its_template(pieces, tmp_path):
    template = "[gMASK]sop{% for m in messages %}<|{{ m.role }}|> {{ m.content }}{% endfor %}"
    tokenizer = load(tmp_path, pieces.serialized_model_proto(), "chatglm3", chat_template=template)
    expected = [281, 283]
    for role, message in zip((285, 286, 287, 286), CHAT, strict=True):
        expected += [role, *pieces.encode("\n"), *pieces.encode(message["content"])]
    assert tokenizer.apply_chat_template(CHAT) == [*expected, 287]
    assert tokenizer.stop_token_ids == [2, 286, 288]


def test_a_text_starts_with_the_prefix_and_sop_stays_text(pieces, tmp_path):
    tokenizer = load(tmp_path, pieces.serialized_model_proto(), "chatglm3")
    assert tokenizer.encode("philosophy") == [281, 283, *pieces.encode("philosophy")]


def test_chatglm2_counts_rounds(pieces, tmp_path):
    tokenizer = load(tmp_path, pieces.serialized_model_proto(), "THUDM/chatglm2-6b")
    text = (
        "[Round 1]\n\n问：Who was Aesop?\n\n答：A writer.\n\n[Round 2]\n\n问：Say <|user|>\n\n答："
    )
    assert tokenizer.apply_chat_template(CHAT[1:]) == [281, 283, *pieces.encode(text)]
    assert tokenizer.apply_chat_template(CHAT[1:], tokenize=False).endswith(text)


def test_a_fine_tune_keeps_its_own_format(pieces, tmp_path):
    template = "[gMASK]sop{% for m in messages %}Q: {{ m.content }}{% endfor %}"
    tokenizer = load(tmp_path, pieces.serialized_model_proto(), "chatglm3", chat_template=template)
    assert tokenizer.apply_chat_template(CHAT[1:2]) == [
        281,
        283,
        *pieces.encode("Q: Who was Aesop?"),
    ]


def test_glm4_needs_no_template(tmp_path):
    tokenizer = load_glm4(tmp_path)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}]) == [
        257,
        258,
        260,
        *b"\nHi",
        261,
    ]
    assert tokenizer.stop_token_ids == [256, 260, 262]


def test_glm4_tools_calls_and_results(tmp_path):
    function = {"name": "weather", "parameters": {"type": "object"}}
    call = {"function": {"name": "weather", "arguments": '{"city": "北京"}'}}
    messages = [
        {"role": "user", "content": "Warm?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "22"},
    ]
    tools = [{"type": "function", "function": function}]
    prompt = load_glm4(tmp_path).apply_chat_template(messages, tools, tokenize=False)
    assert prompt.startswith("[gMASK]<sop><|system|>\n")
    assert f"# 可用工具\n\n## weather\n\n{json.dumps(function, indent=4)}\n" in prompt
    assert prompt.endswith(
        '<|user|>\nWarm?<|assistant|>weather\n{"city": "北京"}<|observation|>\n22<|assistant|>'
    )


def test_glm4s_own_template_finds_the_tools_in_a_message(tmp_path):
    template = "{% for m in messages %}{{ m.tools | length }}<|{{ m.role }}|>{% endfor %}"
    tools = [{"type": "function", "function": {"name": "weather"}}]
    prompt = load_glm4(tmp_path, chat_template=template).apply_chat_template(
        CHAT[1:2], tools, tokenize=False
    )
    assert prompt == "1<|system|>0<|user|>"


def test_an_unknown_role_is_refused(tmp_path):
    with pytest.raises(modelbay.ModelbayError, match="no role 'narrator'"):
        load_glm4(tmp_path).apply_chat_template([{"role": "narrator", "content": "Hi"}])


def test_a_prompt_format_is_not_guessed(tmp_path, pieces):
    load(tmp_path, pieces.serialized_model_proto(), "renamed")
    config = json.loads((tmp_path / "config.json").read_text())
    unclear = config | {"padded_vocab_size": 65024, "rope_ratio": 1}
    (tmp_path / "config.json").write_text(json.dumps(unclear))
    with pytest.raises(modelbay.RequestError, match="ChatGLM2 or a ChatGLM3"):
        modelbay.load_tokenizer(tmp_path).apply_chat_template(CHAT)
