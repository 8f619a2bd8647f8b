import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiny
import tokenizers

import modelbay
from modelbay.checkpoint.folder import Folder
from modelbay.text.readers import Readers
from modelbay.text.settings import TokenizerSettings
from modelbay.text.stream import TextStream

HELLO = [{"role": "user", "content": "Hi"}]
TEXTS = ["the cat sat", " leading", "two  spaces ", "é😀\n\tx", ""]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model", ignore=lambda *_: ["model.safetensors"])


@pytest.fixture
def pieces(folder):
    """The folder with a small SentencePiece model in place of its tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a bat met the rat"] * 9),
        model_writer=model,
        vocab_size=285,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece_matches_its_library(folder, pieces):
    tokenizer = modelbay.load_tokenizer(folder)
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *pieces.encode(text)]
        assert tokenizer.decode(pieces.encode(text)) == text
    assert tokenizer.encode("<s>cat").count(1) == 1
    assert tokenizer.apply_chat_template(HELLO).count(1) == 1


@pytest.mark.parametrize(("legacy", "text"), [(True, "<s> cat"), (False, "<s>cat")])
def test_legacy_decides_on_the_mark_after_a_control_token(folder, pieces, legacy, text):
    tiny.edit_json(folder / "tokenizer_config.json", legacy=legacy)
    tokenizer = modelbay.load_tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode("<s>cat")) == text


def test_an_added_name_can_rename_a_piece(folder, pieces):
    added = {"280": {"content": "<|im_end|>", "special": True, "rstrip": True}}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    tokenizer = modelbay.load_tokenizer(folder)
    assert tokenizer.encode("<|im_end|> \n", add_special_tokens=False) == [280]
    assert 280 in tokenizer.stop_token_ids
    assert tokenizer.decode([280], skip_special_tokens=True) == ""


def test_only_a_new_reply_loses_the_word_start_space(folder, pieces):
    vocabulary = modelbay.load_tokenizer(folder)._vocabulary
    for prefix, expected in (("", "the cat"), (None, " the cat")):
        stream = TextStream(vocabulary, reply_prefix=prefix)
        assert "".join(map(stream.add, pieces.encode("the cat"))) == expected


def test_forced_text_gets_no_word_start_mark(folder, pieces, tiny_llama):
    shutil.copyfile(tiny_llama / "model.safetensors", folder / "model.safetensors")
    with modelbay.Engine(folder, quantization="q8") as engine:
        reply = engine.chat.completions.create(messages=HELLO, regex="the cat[01]sat é")
    assert reply.choices[0].message.content in ("the cat0sat é", "the cat1sat é")


def test_tiktoken_ranks_are_never_read_as_sentencepiece(folder):
    tokens = [bytes([byte]) for byte in range(256)] + [b"at", b"cat"]
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(tokens)]
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_text("".join(lines), newline="")
    with pytest.raises(modelbay.CheckpointError, match="holds tiktoken ranks"):
        modelbay.load_tokenizer(folder)
    readers = Readers(Folder(folder), TokenizerSettings(Folder(folder)))
    vocabulary = readers.tiktoken(pattern=r"\w+|\W", special={"<x>": 258}, prefix=["<x>"])
    assert vocabulary.encode("cat bat<x>", add_special_tokens=True) == [258, 257, 32, 98, 256, 258]
    (folder / "tokenizer.model").write_text("".join(lines[:-1]), newline="")
    with pytest.raises(modelbay.CheckpointError, match="some are missing"):
        readers.tiktoken(pattern=".", special={"<x>": 258})


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model"])
def test_a_cut_off_tokenizer_is_explained(folder, request, name):
    if name == "tokenizer.model":
        request.getfixturevalue("pieces")
    (folder / name).write_bytes((folder / name).read_bytes()[:901])
    with pytest.raises(modelbay.CheckpointError, match=f"Cannot read {name}.*download it again"):
        modelbay.load_tokenizer(folder)


def test_truncation_in_the_file_cuts_nothing(folder):
    limit = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    tiny.edit_json(folder / "tokenizer.json", truncation=limit)
    assert modelbay.load_tokenizer(folder).encode("abcd") == list(b"abcd")


def test_stop_tokens_come_from_every_file(folder):
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": [5, 99999]})
    tiny.edit_json(folder / "config.json", eos_token_id=None, bos_token_id=-1)
    assert modelbay.load_tokenizer(folder).stop_token_ids == [5, tiny.END, 99999]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_comes_first_however_it_was_saved(folder, encoding):
    text = "{{ messages | tojson }}\n{% generation %}é{% endgeneration %}"
    (folder / "chat_template.jinja").write_text(text, encoding, newline="\r\n")
    messages = [{"role": "user", "content": "<ü>"}]
    prompt = modelbay.load_tokenizer(folder).apply_chat_template(messages, tokenize=False)
    assert prompt == json.dumps(messages, ensure_ascii=False) + "\né"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "sandbox"),
        ("{{ messages.append(1) }}", "sandbox"),
        ("\n", "is empty"),
        ("{% if %}", "not valid Jinja"),
        (None, "no chat template.*--conv-template"),
    ],
)
def test_a_templates_faults_are_explained(folder, template, message):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.raises(modelbay.ModelbayError, match=message):
        modelbay.load_tokenizer(folder).apply_chat_template(HELLO)
    replaced = modelbay.load_tokenizer(folder, conv_template="chatml_nosystem")
    assert replaced.apply_chat_template(HELLO, tokenize=False) == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_chat_has_one_bos_though_the_tokenizer_adds_one_too(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    framing = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.post_processor = framing
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in (None, "llama-2", "LM"):
        assert (
            modelbay.load_tokenizer(folder, conv_template=name)
            .apply_chat_template(HELLO)
            .count(256)
            == 1
        )
    assert modelbay.load_tokenizer(folder).encode("<s>a") == [256, 97]


def test_an_output_that_the_tokenizer_lacks_does_not_fail_a_request(engine):
    fields = {"logit_bias": {290: 100}, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    reply = engine.chat.completions.create(messages=HELLO, **fields)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("", 3)


@pytest.mark.parametrize("token", [5, 6])
def test_a_reply_ends_at_either_of_two_end_tokens(tmp_path, token):
    folder = tiny.write_llama(tmp_path)
    tiny.write_json(folder / "generation_config.json", {"eos_token_id": ["5", 6]})
    with modelbay.Engine(folder, quantization="q8") as engine:
        reply = engine.chat.completions.create(
            messages=HELLO, logit_bias={token: 100}, max_tokens=3
        )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "stop")
