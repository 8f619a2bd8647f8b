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
    body, embeddings, formats = QUANTIZATIONS[name]
    assert assert_same_weights(*write_mlc_llama(tmp_path, name, body, embeddings)) == formats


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


@pytest.mark.parametrize(("name", "has_own"), [("LM", True), ("LM", False), ("nonesuch", True)])
def test_converting_does_not_change_the_chat_format(tmp_path, command, name, has_own):
    folder, _ = write_mlc_llama(tmp_path, conv_template=name)
    if not has_own:
        tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    command("gen_config", folder, "-o", tmp_path / "out")
    before, after = map(modelbay.load_tokenizer, (folder, tmp_path / "out"))
    assert after.apply_chat_template(HELLO) == before.apply_chat_template(HELLO)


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


KEPT = {
    "phi3": "max_position_embeddings original_max_position_embeddings rope_scaling "
    "partial_rotary_factor tie_word_embeddings",
    "phi3_v": "max_position_embeddings original_max_position_embeddings rope_scaling img_processor",
    "chatglm": "num_layers kv_channels ffn_hidden_size layernorm_epsilon post_layer_norm rmsnorm "
    "add_bias_linear add_qkv_bias multi_query_attention multi_query_group_num",
    "internlm2": "bias rope_theta",
}
"""The fields of MLC's config classes, beside the sizes. It drops every other key."""
SIZES = "hidden_size vocab_size num_hidden_layers num_attention_heads num_key_value_heads "
SIZES += "intermediate_size rms_norm_eps head_dim "


def mlc_config(config):
    kept = {k: v for k, v in config.items() if k in (SIZES + KEPT[config["model_type"]]).split()}
    kept["context_window_size"] = config.get("seq_length") or config["max_position_embeddings"]
    if config["model_type"] == "chatglm":
        kept["vocab_size"] = config["padded_vocab_size"]
    if config["model_type"].startswith("phi3"):
        kept["position_embedding_base"] = config.get("rope_theta", 10000)
    return kept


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


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("phi3", "sliding_window"),
        ("phi3v", "sliding_window"),
        ("chatglm", "rope_ratio"),
        ("internlm2", "rope_scaling"),
    ],
)
def test_each_family(tmp_path, command, family, lost):
    folder, plain = write_family(tmp_path, family)
    with pytest.raises(modelbay.CheckpointError, match=f"{lost}(?s:.*)--original-config"):
        Source.open(folder)
    command("convert", folder, "--original-config", plain, "-o", tmp_path / "out")
    for source in (Source.open(folder, original_config=plain), Source.open(tmp_path / "out")):
        assert source.config == Source.open(plain).config
        assert assert_same_weights(source, plain) == {"int4"}


def test_a_picture_is_cropped_as_the_original_says(tmp_path, command):
    def crops(source):
        picture = Image.new("RGB", (64, 64))
        made = source.family.preprocess_image(source.config, source.folder, picture)
        return len(made.arrays["pixels"]) - 1

    folder, plain = write_family(tmp_path, "phi3v")
    tiny.write_json(plain / "preprocessor_config.json", {"num_crops": 9})
    command("gen_config", folder, "--original-config", plain, "-o", tmp_path / "out")
    assert crops(Source.open(folder, original_config=plain)) == 9
    assert crops(Source.open(tmp_path / "out")) == 9
    with pytest.raises(modelbay.CheckpointError, match=r"no preprocessor_config\.json"):
        crops(Source.open(folder, original_config=plain / "config.json"))


def edit_model_config(folder, **changes):
    values = json.loads((folder / "mlc-chat-config.json").read_text())["model_config"]
    tiny.edit_json(folder / "mlc-chat-config.json", model_config=values | changes)


def test_a_scaling_that_mlc_dropped_comes_from_the_original(tmp_path, scores):
    """As in DeepSeek-Coder, whose folder looks like that of a model with plain rope."""
    folder, plain = write_mlc_llama(tmp_path)
    tiny.edit_json(plain / "config.json", rope_scaling={"type": "linear", "factor": 4})
    edit_model_config(folder, rope_scaling=None)
    with pytest.raises(modelbay.CheckpointError, match=r"rope_scaling(?s:.*)--original-config"):
        modelbay.Engine(folder)
    assert modelbay.load_tokenizer(folder).encode("a") == [97]
    with modelbay.Engine(folder, original_config=plain) as engine:
        own = tiny.prompt_logprobs(engine, tiny.random_ids(40))
    assert np.abs(own - scores(plain, "q0f32")).max() < 0.1


@pytest.mark.parametrize(
    "original",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}},
        {"model_type": "mistral", "sliding_window": 4096},
    ],
)
def test_the_ways_to_give_the_original(tmp_path, original):
    folder, plain = write_mlc_llama(tmp_path)
    tiny.edit_json(plain / "config.json", **original)
    edit_model_config(folder, rope_scaling=None, sliding_window_size=64, context_window_size=-1)
    expected, file = Source.open(plain).config, tmp_path / "saved.json"
    file.write_bytes((plain / "config.json").read_bytes())
    assert Source.open(folder, original_config=file).config == expected
    file.rename(folder / "config.json")
    assert Source.open(folder).config == expected


def test_mlcs_window_with_sinks_is_not_taken_for_mistrals(tmp_path):
    folder, _ = write_mlc_llama(tmp_path)
    tiny.edit_json(folder / "mlc-chat-config.json", model_type="mistral")
    edit_model_config(folder, sliding_window_size=1024, attention_sink_size=4)
    with pytest.raises(modelbay.CheckpointError, match="did not record sliding_window"):
        Source.open(folder)


def test_llama_3s_scaling_is_recorded(tmp_path):
    folder, _ = write_mlc_llama(tmp_path)
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    edit_model_config(folder, rope_scaling=scaling, position_embedding_base=5e5)
    rope = Source.open(folder).config.rope
    assert (rope.scaling, rope.factor, rope.theta) == ("llama3", 8, 5e5)


@pytest.mark.parametrize(
    ("recorded", "original", "message"),
    [
        ({}, {"num_hidden_layers": 3}, "num_hidden_layers is 3, but the folder's is 2"),
        ({}, {"num_key_value_heads": None}, "kv_heads is 6, but the folder's is 2"),
        ({}, {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ({}, {"model_type": "qwen2"}, "model_type"),
        ({"position_embedding_base": 5e5}, {}, "rope_theta"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, {}, "rope_type"),
    ],
)
def test_another_models_config_is_refused(tmp_path, recorded, original, message):
    folder, plain = write_mlc_llama(tmp_path)
    edit_model_config(folder, **recorded)
    tiny.edit_json(plain / "config.json", **original)
    with pytest.raises(modelbay.CheckpointError, match=f"is not that of .*{message}"):
        Source.open(folder, original_config=plain)


def test_a_checkpoint_takes_no_original(tiny_llama):
    with pytest.raises(modelbay.RequestError, match="Leave out --original-config"):
        Source.open(tiny_llama, original_config=tiny_llama)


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
        (with_chat_config(model_type="rwkv"), "modelbay-rwkv does not read such folders"),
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
