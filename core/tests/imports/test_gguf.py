"""GGUF files. The gguf package writes them, and decodes their blocks for comparison."""

import io
import json
import random
import struct

import gguf
import numpy as np
import pytest
import quantizers
import sentencepiece
import tiny
from gguf_files import TYPES, WIDE, random_blocks, write_pair

import modelbay
from modelbay.checkpoint.gguf import names
from modelbay.checkpoint.gguf.blocks import BLOCK_TYPES
from modelbay.checkpoint.rows import form_of
from modelbay.pipeline.source import Source

HELLO = [{"role": "user", "content": "Héllo <|im_end|> 12"}]
MIXED = {"attn_v": "Q6_K", "attn_": "Q4_K", "gate": "IQ4_XS", "ffn_": "Q5_0", "embd": "Q8_0"}


def same_values(file, plain):
    found, expected = quantizers.parameters(file), quantizers.parameters(plain)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor.whole(), expected[name].whole(), name)
    return found


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_blocks_keep_their_values(name):
    data, format = random_blocks((9, 512), TYPES[name]), BLOCK_TYPES[name].format
    rows = BLOCK_TYPES[name].read(data)
    np.testing.assert_array_equal(rows.values(), gguf.dequantize(data, TYPES[name]))
    assert format.integer_products
    assert format.code_range[0] <= rows.codes.min() <= rows.codes.max() <= format.code_range[1]


def test_a_file_is_the_checkpoint_that_it_was_made_from(tmp_path):
    file, plain = write_pair(tmp_path)
    (file.parent / "tokenizer.json").write_text("Another model's.")
    assert Source.open(file).config == Source.open(plain).config
    same_values(file, plain)
    ours, theirs = modelbay.load_tokenizer(file), modelbay.load_tokenizer(plain)
    assert ours.apply_chat_template(HELLO) == theirs.apply_chat_template(HELLO)
    assert ours.stop_token_ids == theirs.stop_token_ids


def test_mixed_types_run_on_their_codes_also_when_converted(tmp_path, command):
    file, plain = write_pair(tmp_path, MIXED, **WIDE)
    qkv = same_values(file, plain)["layers.0.self_attn.qkv_proj.weight"]
    assert [format.name for format, _ in form_of(qkv)[1]] == ["q4_k", "q6_k"]
    command("convert", file, "-o", tmp_path / "out")
    scores = []
    for model, quantization in ((file, None), (tmp_path / "out", None), (file, "q0f32")):
        with modelbay.Engine(model, quantization=quantization) as engine:
            scores.append(tiny.prompt_logprobs(engine, tiny.random_ids(40)))
            assert engine.chat.completions.create(messages=HELLO, max_tokens=1).usage.prompt_tokens
    np.testing.assert_array_equal(scores[0], scores[1])
    assert np.abs(np.subtract(scores[0], scores[2])).mean() < 0.05  # Activations are rounded.


def test_another_type_is_rounded_again_with_a_notice(tmp_path, capsys):
    file, plain = write_pair(tmp_path, {"ffn_down": "IQ2_XXS"}, **WIDE)
    down = same_values(file, plain)["layers.0.mlp.down_proj.weight"]
    assert "no kernels for IQ2_XXS" in capsys.readouterr().err
    error = down.coding.read(0, 256).values() - down.whole()
    assert 0 < np.linalg.norm(error) < 0.06 * np.linalg.norm(down.whole())


def test_any_part_of_a_split_file_or_its_folder_names_the_model(tmp_path):
    first, plain = write_pair(tmp_path, parts=3)
    last = max(first.parent.iterdir())
    for name in (first, last, first.parent):
        same_values(name, plain)
    last.unlink()
    with pytest.raises(modelbay.CheckpointError, match=f"{last.name} is missing"):
        Source.open(first)
    with pytest.raises(modelbay.CheckpointError, match="one of 3 parts"):
        Source.open(first.rename(tmp_path / "alone.gguf"))


def test_a_file_needs_no_suffix_and_its_tower_is_named(tmp_path, capsys):
    file, plain = write_pair(tmp_path)
    (file.parent / "mmproj-model-f16.gguf").touch()
    same_values(file.rename(file.with_name("sha256-0123")), plain)
    assert "mmproj-model-f16.gguf is not used" in capsys.readouterr().err


def test_rope_factors_sampling_and_stops_come_from_the_file(tmp_path):
    def change(writer):
        writer.add_tensor("rope_freqs.weight", np.arange(1, 9, dtype=np.float32))
        writer.add_rope_freq_base(5e5)
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_eot_token_id(257)

    source = Source.open(write_pair(tmp_path, change=change)[0])
    turns = 1000 * 5e5 ** -(np.arange(8) / 8) / np.arange(1, 9)
    angles = source.config.rope.angles(np.array([1000]), np.array([1001]))[0]
    np.testing.assert_allclose(angles, [*np.cos(turns), *np.sin(turns)], atol=1e-6)
    assert source.folder.settings("generation_config.json").values == {
        "do_sample": True, "temperature": 0.6, "eos_token_id": [257, tiny.END],
    }  # fmt: skip


@pytest.mark.parametrize("has_scores", [True, False])
def test_a_sentencepiece_vocabulary_encodes_as_its_own_model_does(tmp_path, has_scores):
    chance, written = random.Random(0), io.BytesIO()
    lines = ["".join(chance.choices("aeinrst  é", k=60)) for _ in range(200)]
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=written, model_type="bpe", vocab_size=300,
        byte_fallback=True, minloglevel=2, **options,
    )  # fmt: skip
    own, ids = sentencepiece.SentencePieceProcessor(model_proto=written.getvalue()), range(300)

    def change(writer):
        for key in [key for key in writer.kv_data[0] if key.startswith("tokenizer.ggml")]:
            del writer.kv_data[0][key]
        writer.add_tokenizer_model("llama")
        writer.add_token_list([own.id_to_piece(n) for n in ids])
        writer.add_token_scores([own.get_score(n) if has_scores else -1000.0 for n in ids])
        writer.add_token_types([2, 3, 3] + [6 if own.is_byte(n) else 1 for n in ids[3:]])
        writer.add_bos_token_id(1)

    tokenizer = modelbay.load_tokenizer(write_pair(tmp_path, change=change)[0])
    for text in (*lines[:20], "  Zürich 日本\n\n"):
        assert tokenizer.encode(text) == [1, *own.encode(text)]
        assert tokenizer.decode(own.encode(text)) == text


def replacing(key, value):
    def change(writer):
        writer.kv_data[0].pop(key, None)
        (writer.add_string if isinstance(value, str) else writer.add_float32)(key, value)

    return {"change": change}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "acme"}, "No installed plugin reads the GGUF architecture 'acme'"),
        ({"architecture": "clip"}, "is a picture tower"),
        (replacing("general.type", "adapter"), "is a LoRA adapter"),
        (replacing("llama.attention.clamp_kqv", 8), "clamp_kqv.*does not know what that changes"),
        (replacing("tokenizer.ggml.pre", "acme"), '"pre": "acme", but modelbay does not know'),
        (replacing("tokenizer.ggml.pre", "default"), "does not say how its tokenizer splits"),
        (replacing("tokenizer.ggml.tokens", "a"), "no sound list tokenizer.ggml.tokens"),
        (replacing("llama.embedding_length", 64), "has the shape"),
    ],
)
def test_what_cannot_run_is_named(tmp_path, options, message):
    with pytest.raises(modelbay.ModelbayError, match=message):
        modelbay.load_tokenizer(file := write_pair(tmp_path, **options)[0])
        quantizers.parameters(file)


def after(data, mark, skip, new):
    at = data.index(mark) + len(mark) + skip
    return data[:at] + new + data[at + len(new) :]


HUGE = struct.pack("<Q", 1 << 60)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1000],
        lambda data: data[:2000],
        lambda data: data[:4],
        lambda data: after(data, b"GGUF", 4, HUGE),
        lambda data: after(data, b"GGUF", 12, HUGE),
        lambda data: after(data, b"GGUF", 20, HUGE),
        lambda data: after(data, b"tokenizer.ggml.tokens", 8, HUGE),
        lambda data: after(data, b"tokenizer.ggml.tokens", 16, HUGE),
        lambda data: after(data, b"tokenizer.ggml.token_type", 8, HUGE),
        lambda data: after(data, b"token_embd.weight", 4, HUGE),
        lambda data: after(data, b"token_embd.weight", 24, HUGE),
    ],
)
def test_a_cut_or_false_file_is_refused(tmp_path, damage):
    file = write_pair(tmp_path)[0]
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(modelbay.CheckpointError, match=r"is cut off or damaged.*Download it again"):
        Source.open(file)


def test_any_damage_to_the_header_is_harmless_or_explained(tmp_path):
    file, chance, refused = write_pair(tmp_path, {"ffn": "Q4_0"})[0], random.Random(0), 0
    whole, end = file.read_bytes(), gguf.GGUFReader(file).data_offset
    vocabulary = range(whole.index(b"ggml.tokens") + 60, whole.index(b"ggml.token_type"))
    for at in chance.sample([at for at in range(end) if at not in vocabulary], 80):
        file.write_bytes(whole[:at] + bytes([chance.choice([0, 1, 9, 128, 255])]) + whole[at + 1 :])
        try:
            Source.open(file).tensors()
            modelbay.load_tokenizer(file).encode("Hi")
        except modelbay.ModelbayError as error:
            assert "failed in" not in str(error)  # That would blame the plugin.
            refused += 1
    assert 15 < refused < 80


REPOSITORY = [
    "README.md", "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m.IQ4_XS.gguf", "m-UD-Q4_K_XL.gguf",
    "m-BF16.gguf", "mmproj-F16.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [(None, 1), ("q4_k", 2), ("IQ4_XS", 3), ("Q4_K_XL", 4), ("m-BF16.gguf", 5), ("Q8_0", 7)],
)
def test_a_type_chooses_one_of_a_repositorys_files(wanted, chosen):
    assert names.choose("org/m", REPOSITORY, wanted) == REPOSITORY[chosen]


def test_a_type_that_is_not_there_gets_the_list():
    with pytest.raises(modelbay.CheckpointError, match=r"no GGUF file in F16.*Q8_0, BF16, Q4_K,"):
        names.choose("org/m", REPOSITORY, "F16")


def test_inspect_names_the_files_type(tmp_path, command):
    change = lambda writer: writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)  # noqa: E731
    file = write_pair(tmp_path, MIXED, change=change, **WIDE)[0]
    assert json.loads(command("inspect", file, "--json"))["default_quantization"] == "Q4_K_M"
