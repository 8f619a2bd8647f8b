"""Folders that MLC-LLM converted. The names and the keys here follow its source."""

import functools
import json
import re

import ml_dtypes
import numpy as np
import pytest
import quantizers
import tiny
from PIL import Image
from quantizers import assert_same_weights, awq, mlc_groups, write_mlc, write_mlc_llama
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.pipeline.source import Source
from modelbay.testing import write_example

HELLO = [{"role": "user", "content": "Hi"}]
INLINE = {
    "system_template": "<{system_message}>",
    "system_message": "S",
    "system_prefix_token_ids": [256],
    "add_role_after_system_message": False,
    "roles": {"user": "U", "assistant": "A"},
    "seps": ["|", "$"],
    "role_content_sep": ": ",
    "role_empty_sep": ":",
    "stop_str": ["$"],
    "stop_token_ids": [257, 2],
}


def float8(weight, dtype=ml_dtypes.float8_e4m3fn, scale=2**-9):
    codes = (weight / scale).astype(dtype)
    scales = dict.fromkeys(("q_scale", "q_calibration_scale"), np.full(1, scale, "f4"))
    return {"q_weight": codes} | (scales if scale != 1 else {}), codes.astype("f4") * scale


def groups(**options):
    return functools.partial(mlc_groups, **options)


def floats(weight):
    return {"weight": weight.astype("f2")}, weight.astype("f2")


QUANTIZATIONS = {
    "q0f16": (floats, None, set()),
    "q4f16_1": (groups(), groups(), {"int4"}),
    "q4f16_0": (groups(turned=True), groups(), {"int4"}),
    "q4f16_2": (groups(), None, {"int4"}),
    "q4f32_1": (groups(dtype=np.float32), groups(dtype=np.float32), {"int4"}),
    "q3f16_1": (groups(bits=3), groups(bits=3), {"int3"}),
    "q3f16_0": (groups(bits=3, turned=True), groups(bits=3), {"int3"}),
    "e4m3_e4m3_f16": (float8, None, {"float8_e4m3fn"}),
    "e5m2_e5m2_f16": (lambda w: float8(w, ml_dtypes.float8_e5m2, 1), None, {"float8_e5m2"}),
    "q4f16_autoawq": (lambda w: awq(w, 128), None, {"int4_zeros"}),
}


@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_each_quantization(tmp_path, name):
    body, edges, formats = QUANTIZATIONS[name]
    assert assert_same_weights(*write_mlc_llama(tmp_path, name, body, edges)) == formats


def test_it_runs_as_it_is_and_converted(tmp_path, scores, command):
    folder, plain = write_mlc_llama(tmp_path, temperature=0.3, conv_template=INLINE)
    (folder / "tensor-cache.json").rename(folder / "ndarray-cache.json")
    exact, own = scores(plain, "q0f32"), scores(folder / "mlc-chat-config.json")
    assert np.abs(own - exact).max() < 0.1 < exact.std() / 5  # Activations are rounded.
    command("convert", folder, "-o", out := tmp_path / "out")
    assert list(scores(out)) == list(own)
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.3


def test_the_inline_template_serves_where_the_tokenizer_has_none(tmp_path, command):
    folder, _ = write_mlc_llama(tmp_path, conv_template=INLINE)
    chat = [*HELLO, {"role": "assistant", "content": "Yes"}, *HELLO]
    assert "<|im_start|>" in modelbay.load_tokenizer(folder).apply_chat_template(
        chat, tokenize=False
    )
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    command("convert", folder, "-o", tmp_path / "out")
    for tokenizer in map(modelbay.load_tokenizer, (folder, tmp_path / "out")):
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "<s><S>Hi|A: Yes$U: Hi|A:"
        assert tokenizer.stop_token_ids == [257, tiny.END]  # Here 2 is no control token.


def phi_names(tensors, root):
    names = {
        r"^model\.embed_tokens": f"{root}.embd",
        r"^model\.norm": f"{root}.norm",
        r"^model\.layers\.(\d)\.input_layernorm": rf"{root}.h.\1.ln",
        r"^model\.layers\.(\d)\.self_attn\.o_proj": rf"{root}.h.\1.mixer.out_proj",
        r"^model\.layers\.(\d)\.self_attn": rf"{root}.h.\1.mixer",
        r"^model\.layers": f"{root}.h",
        r"^model\.vision": "vision",
        r"img_projection\.0": "img_projection.linear_1",
        r"img_projection\.2": "img_projection.linear_2",
    }
    for old, new in names.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def chatglm_names(tensors):
    kept = {name: tensor for name, tensor in tensors.items() if "inv_freq" not in name}
    return {name.replace(".word_embeddings", ""): tensor for name, tensor in kept.items()}


def internlm2_names(tensors):
    tensors = quantizers.fused(tensors, "gate_up_proj", "w1", "w3")
    for name in [name for name in tensors if "wqkv" in name]:
        rest = tensors[name].shape[1:]
        parts = np.split(tensors[name].reshape(2, 4, -1, *rest), [2, 3], axis=1)
        tensors[name] = np.concatenate([part.reshape(-1, *rest) for part in parts])
    return {name: tensor for name, tensor in tensors.items() if "inv_freq" not in name}


FAMILIES = {
    "phi3": functools.partial(phi_names, root="transformer"),
    "phi3v": functools.partial(phi_names, root="model"),
    "chatglm": chatglm_names,
    "internlm2": internlm2_names,
}


def mlc_config(config):
    config = {key: value for key, value in config.items() if key != "embd_layer"}
    if config["model_type"] == "chatglm":
        config["vocab_size"] = config.pop("padded_vocab_size")
        return config | {"context_window_size": config.pop("seq_length")}
    if config["model_type"] == "internlm2":
        config["context_window_size"] = config.pop("max_position_embeddings")
        return config
    base = config.pop("rope_theta", 10000)
    return config | {"position_embedding_base": base, "context_window_size": 32}


def write_family(folder, family):
    """Rows are quantized each on its own, so it does not matter that MLC first sorts them."""
    plain = write_example(f"modelbay-{family}", folder / "plain", family)
    tensors, config = (
        load_file(plain / "model.safetensors"),
        Source.open(plain).folder.settings("config.json"),
    )

    def chosen(name):
        return "img_processor" not in name

    stored, _ = quantizers.quantized(FAMILIES[family](tensors), mlc_groups, chosen)
    save_file(quantizers.quantized(tensors, mlc_groups, chosen)[1], plain / "model.safetensors")
    model_type = config.text("model_type")
    return write_mlc(
        folder / "mlc", stored, model_type, "q4f16_1", mlc_config(config.values)
    ), plain


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tmp_path, command, family):
    folder, plain = write_family(tmp_path, family)
    command("convert", folder, "-o", tmp_path / "out")
    for model in (folder, tmp_path / "out"):
        assert Source.open(model).config == Source.open(plain).config
        assert assert_same_weights(model, plain) == {"int4"}


def test_a_picture_is_cropped_as_mlc_crops_it(tmp_path):
    source = Source.open(write_family(tmp_path, "phi3v")[0])
    made = source.family.preprocess_image(source.config, source.folder, Image.new("RGB", (64, 64)))
    assert len(made.arrays["pixels"]) == 1 + 16


def edit_model_config(folder, **changes):
    values = json.loads((folder / "mlc-chat-config.json").read_text())["model_config"]
    tiny.edit_json(folder / "mlc-chat-config.json", model_config=values | changes)


@pytest.mark.parametrize(
    ("vocab_size", "context", "ratio"),
    [(65024, 8192, 1), (65024, 32768, 50), (151552, 131072, 500)],
)
def test_chatglms_lost_rope_ratio_is_assumed_aloud(tmp_path, capsys, vocab_size, context, ratio):
    folder, _ = write_family(tmp_path, "chatglm")
    edit_model_config(folder, rope_ratio=None, vocab_size=vocab_size, context_window_size=context)
    assert Source.open(folder).config.rope.theta == 10000 * ratio
    assert f'"rope_ratio", so {ratio} is assumed' in capsys.readouterr().err


def test_llamas_rope_may_have_been_lost(tmp_path, capsys):
    folder, _ = write_mlc_llama(tmp_path)
    edit_model_config(folder, context_window_size=16384)
    Source.open(folder)
    assert "plain rope at base 10000" in capsys.readouterr().err
    edit_model_config(folder, rope_theta=100000)
    assert Source.open(folder).config.rope.theta == 100000
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("size", "window"), [(-1, None), (512, 512)])
def test_mistrals_window(tmp_path, size, window):
    folder, _ = write_mlc_llama(tmp_path)
    tiny.edit_json(folder / "mlc-chat-config.json", model_type="mistral")
    edit_model_config(folder, sliding_window_size=size, context_window_size=-1)
    assert Source.open(folder).config.window == window


def with_chat_config(**changes):
    return lambda folder: tiny.edit_json(folder / "mlc-chat-config.json", **changes)


def with_listing(old, new):
    def damage(folder):
        file = folder / "tensor-cache.json"
        file.write_text(file.read_text().replace(old, new, 1))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_chat_config(quantization="q4f16_ft"), "as MLC's q4f16_ft"),
        (with_chat_config(quantization="q0f16"), "already quantized .U32"),
        (with_chat_config(model_type="gemma"), "modelbay-gemma does not read such folders"),
        (lambda f: (f / "mlc-chat-config.json").unlink(), "but no mlc-chat-config.json"),
        (lambda f: (f / "tensor-cache.json").unlink(), "has no weights"),
        (lambda f: (f / "params_shard_1.bin").unlink(), "params_shard_1.bin is missing"),
        (lambda f: (f / "params_shard_1.bin").write_bytes(b"short"), "cut off"),
        (with_listing("params_shard_0", "../params_shard_0"), "no file in its folder"),
        (with_listing('"byteOffset": 0', '"byteOffset": -8'), "cut off"),
    ],
)
def test_a_fault_is_explained(tmp_path, damage, message):
    folder, _ = write_mlc_llama(tmp_path)
    damage(folder)
    with pytest.raises(modelbay.CheckpointError, match=message):
        quantizers.parameters(folder)
