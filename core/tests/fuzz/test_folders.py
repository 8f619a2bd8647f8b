"""Seeded damage to each file that modelbay parses gives a result or an explanation, no crash."""

import base64
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import quantizers
import tiny
from nonsense import damaged_bytes, damaged_json
from safetensors.numpy import save_file

import modelbay
from modelbay.checkpoint.mapping import apply_rules
from modelbay.cli import main
from modelbay.pipeline.source import Source

ROUNDS = 24
EXAMPLES = sorted(Path(__file__).parents[3].glob("plugins/*/src/*/examples/*/config.json"))
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}] * 2
INLINE = {
    **dict.fromkeys(("system_message", "role_content_sep", "role_empty_sep"), "a"),
    "system_template": "{system_message}",
    "system_prefix_token_ids": [256],
    "roles": {"user": "U", "assistant": "A", "tool": "T"},
    "role_templates": {"user": "{user_message}"},
    "seps": ["|"],
    "stop_str": ["$"],
    "stop_token_ids": [257],
}


@pytest.fixture
def damage(fuzz):
    """Damages one of the files `names` at a time, and has `use` read the folder."""

    def run(folder, names, use, rounds=ROUNDS):
        def case(chance):
            file = folder / chance.choice(names)
            whole = file.read_bytes()
            by_value = file.suffix == ".json" and chance.random() < 0.9
            file.write_bytes((damaged_json if by_value else damaged_bytes)(whole, chance))
            try:
                with np.errstate(all="ignore"):
                    use(folder)
            except modelbay.ModelbayError as error:
                assert "failed in" not in str(error) and len(str(error)) <= 1200, error
            finally:
                file.write_bytes(whole)

        use(folder)
        fuzz(case, rounds)

    return run


def read_weights(source):
    for tensor in apply_rules(source.tensors(), source.rules()).values():
        if tensor.coding:
            tensor.coding.read(0, tensor.shape[0]).values()
        if tensor.dtype.startswith(("F", "BF")):
            tensor.whole()


def read_text(folder):
    tokenizer = modelbay.load_tokenizer(folder)
    tokenizer.decode([*tokenizer.apply_chat_template(CHAT), *tokenizer.encode("a cat")])


def read_all(folder):
    source = Source.open(folder)
    source.folder.stored_scheme()
    source.folder.tensor_shapes()
    source.weights_stamp()
    read_weights(source)
    read_text(folder)


@pytest.mark.fuzz_share(0.1)
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.parent.name)
def test_each_familys_config(damage, tmp_path, file):
    folder = shutil.copytree(file.parent, tmp_path / "model")
    damage(folder, ["config.json"], lambda folder: Source.open(folder).rules(), ROUNDS // 8)


def test_a_checkpoints_side_files(damage, tmp_path):
    folder = tiny.write_llama(tmp_path)
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    added = {"259": {"content": "<x>", "special": True, "lstrip": False}}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, add_bos_token=True)
    files = {
        "model.safetensors.index.json": {"weight_map": {"a": "one.safetensors"}},
        "generation_config.json": {"eos_token_id": [1, 2]},
        "special_tokens_map.json": {"unk_token": {"content": "<x>"}},
        "added_tokens.json": {"<y>": 260},
    }
    for name, values in files.items():
        tiny.write_json(folder / name, values)
    damage(folder, [*files, "tokenizer_config.json", "tokenizer.json", "one.safetensors"], read_all)


def blocks(weight):
    scales = np.ones([-(-size // 32) for size in weight.shape], "f4")
    return {"weight": weight.astype(ml_dtypes.float8_e4m3fn), "weight_scale": scales}, weight


WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True, "block_structure": [32, 32]}
DECLARED = {
    "awq": (quantizers.awq, {"bits": 4, "group_size": 32, "version": "gemm", "backend": "autoawq"}),
    "gptq": (
        quantizers.gptq,
        {"bits": 4, "group_size": 32, "sym": True, "desc_act": False, "meta": {"quantizer": ["a"]}},
    ),
    "compressed-tensors": (
        blocks,
        {"format": "float-quantized", "config_groups": {"a": {"weights": WEIGHTS}}},
    ),
}


@pytest.mark.parametrize("method", DECLARED)
def test_a_quantizers_settings(damage, tmp_path, method):
    quantizer, declared = DECLARED[method]
    folder, _ = quantizers.write_pair(tmp_path, quantizer, None)
    tiny.write_json(folder / "quantize_config.json", {"quant_method": method, **declared})
    damage(folder, ["quantize_config.json"], lambda f: read_weights(Source.open(f)), ROUNDS // 2)


def test_a_folder_of_mlcs(damage, tmp_path):
    folder, _ = quantizers.write_mlc_llama(tmp_path, conv_template=INLINE, temperature=1)
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=None)
    damage(folder, ["mlc-chat-config.json", "tensor-cache.json"], read_all)


def test_a_converted_folder(damage, tmp_path):
    declared = {"quant_method": "gptq", "bits": 4, "sym": False}
    coded, _ = quantizers.write_pair(
        tmp_path, lambda weight: quantizers.gptq(weight, sym=False, desc_act=True), declared
    )
    main(["convert", str(coded), "-o", str(out := tmp_path / "out")], standalone_mode=False)
    names = ["modelbay.json"] * 4 + ["mlc-chat-config.json", "checkpoint-shapes.json"]
    damage(out, [*names, "weights-00001.safetensors"], read_all)


def test_an_adapters_config(damage, tiny_llama, tmp_path):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"
    tensors = {name.format(part): np.ones((96, 96), "f4") for part in "AB"}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 96, "lora_alpha": 8, "use_rslora": False, "use_dora": False}
    config |= {"rank_pattern": {"q_proj": 96}, "alpha_pattern": {"x": 1}, "init_lora_weights": True}
    tiny.write_json(tmp_path / "adapter_config.json", config)
    source = Source.open(tiny_llama)
    damage(tmp_path, ["adapter_config.json"], lambda f: read_weights(source.with_adapter(str(f))))


def test_tiktoken_ranks(damage, tmp_path):
    (config,) = (file for file in EXAMPLES if file.parent.name == "chatglm")
    shutil.copyfile(config, tmp_path / "config.json")
    tokens = [bytes([byte]) for byte in range(256)] + [b"at", b"cat"]
    lines = "".join(f"{base64.b64encode(t).decode()} {rank}\n" for rank, t in enumerate(tokens))
    (tmp_path / "tokenizer.model").write_text(lines, "utf-16")
    tiny.write_json(tmp_path / "tokenizer_config.json", {"chat_template": tiny.TEMPLATE})
    assert modelbay.load_tokenizer(tmp_path).encode("cat") == [257]
    (tmp_path / "tokenizer.model").write_text(lines)
    damage(tmp_path, ["tokenizer.model"], read_text)
