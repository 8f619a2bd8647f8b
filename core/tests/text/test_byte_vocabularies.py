"""tekken.json, and lists of tokens that are matched greedily."""

import base64
import json
import random

import pytest
import tiny

import modelbay
from modelbay.plugin import CheckpointError

WORDS = [
    b"th",
    b"he",
    b"the",
    b" the",
    b"in",
    b"ing",
    b"  ",
    b"\n\n",
    "é".encode(),
    b"it's",
    b'"\\',
]
PIECES = [*(bytes([byte]) for byte in range(256)), *WORDS]
CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]


def texts():
    generator, parts = random.Random(0), [*map(bytes.decode, WORDS), *"the ing\n1é今🙂\u2028"]
    return ["".join(generator.choices(parts, k=20)) for _ in range(50)]


@pytest.fixture
def model(tmp_path):
    folder = tiny.write_llama(tmp_path / "model")
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return folder


def write_tekken(folder, **changes):
    sizes = {"default_vocab_size": 8 + len(PIECES) - 2, "default_num_special_tokens": 8}
    values = {
        "config": {"pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", "version": "v13", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(piece).decode()}
            for n, piece in enumerate(PIECES)
        ],
        "special_tokens": [{"rank": n, "token_str": name} for n, name in enumerate(CONTROLS)],
    }
    tiny.write_json(folder / "tekken.json", values | changes)


def test_tekken_alone_gives_the_ids_of_transformers(model):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    write_tekken(model)
    ours = modelbay.load_tokenizer(model)
    theirs = MistralConverter(str(model / "tekken.json")).converted()
    for text in [*texts(), "[INST]the<SPECIAL_6>[/INST]"]:
        assert ours.encode(text) == [1, *theirs.encode(text).ids]
        assert ours.decode(ours.encode(text)) == "<s>" + text
    assert 2 in ours.stop_token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"special_tokens": None}, "Add the publisher's tokenizer.json"),
        ({"vocab": [{"token_bytes": "AA=="}]}, "some are missing"),
        ({"vocab": [{"token_bytes": "?"}]}, "Cannot read tekken.json"),
    ],
)
def test_a_tekken_file_that_cannot_be_used(model, changes, message):
    write_tekken(model, **changes)
    with pytest.raises(CheckpointError, match=message):
        modelbay.load_tokenizer(model)


def longest_matches(data):
    if not data:
        return []
    piece = max((each for each in PIECES if data.startswith(each)), key=len)
    return [1 + PIECES.index(piece), *longest_matches(data[len(piece) :])]


@pytest.mark.parametrize(
    ("name", "lines", "saved_as"),
    [
        ("a_vocab_v1.txt", [f"{n} {x!r} {len(x)}" for n, x in enumerate(PIECES, 1)], "utf-8"),
        ("a_vocab_v1.txt", [f"{n} {x!r} {len(x)}\r" for n, x in enumerate(PIECES, 1)], "utf-8-sig"),
        ("vocab.txt", [repr(x) for x in [b"<s>", *PIECES]], "utf-8"),
    ],
)
def test_a_list_of_literals_is_matched_greedily(model, command, tmp_path, name, lines, saved_as):
    (model / name).write_bytes("\n".join([*lines, ""]).encode(saved_as))
    added = {"added_tokens_decoder": {"0": {"content": "<s>", "special": True}}}
    (model / "tokenizer_config.json").write_text(json.dumps(added))
    command("convert", model, "-q", "q8", "-o", tmp_path / "converted")
    for tokenizer in map(modelbay.load_tokenizer, (model, tmp_path / "converted")):
        for text in texts():
            assert tokenizer.encode("<s>" + text) == [0, *longest_matches(text.encode())]
            assert tokenizer.decode(tokenizer.encode(text)) == text
