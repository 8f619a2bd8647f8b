"""Adapters that PEFT saves, against what PEFT computes with them."""

import numpy as np
import pytest
import tiny
from quantizers import awq, parameters, write_pair
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.pipeline.source import Source
from modelbay.testing import write_example


def adapted(base, folder, **options):
    """A model with a random adapter, which is saved in `folder`."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder, save_embedding_layers="auto")
    return model


def assert_merged_as_peft_does(base, tmp_path, **options):
    model = adapted(base, tmp_path / "adapter", **options)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    found = parameters(Source.open(base).with_adapter(str(tmp_path / "adapter")))
    before, expected = parameters(base), parameters(tmp_path / "merged")
    assert found.keys() == expected.keys()
    assert any(not np.allclose(found[n].whole(), before[n].whole(), atol=1e-3) for n in found)
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor.whole(), expected[name].whole(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_converted_model_gives_pefts_logits(tmp_path, scores, command, tied):
    import torch

    base, adapter = tiny.write_llama(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "lora"
    modules = ["q_proj", "v_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
    model, ids = adapted(base, adapter, target_modules=modules), tiny.random_ids(40)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(39), ids[1:]]
    flags = "-q", "q0f32", "-o", tmp_path / "out"
    command("convert_weight", base, "--lora-adapter", adapter, *flags)
    command("gen_config", base, *flags)
    np.testing.assert_allclose(scores(tmp_path / "out"), expected, atol=2e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp.*": 20}},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "norm"], "layers_to_transform": None},
    ],
    ids=lambda options: next(iter(options)),
)
def test_variants(tiny_llama, tmp_path, options):
    assert_merged_as_peft_does(tiny_llama, tmp_path, **options)


def test_a_family_that_stores_its_matrices_transposed(tmp_path):
    base = write_example("modelbay-gpt2", tmp_path / "base", "gpt2")
    options = {"fan_in_fan_out": True, "use_dora": True, "bias": "lora_only"}
    assert_merged_as_peft_does(base, tmp_path, **options)


def test_a_quantized_base_is_decoded_first(tmp_path):
    coded, plain = write_pair(tmp_path, awq, {"quant_method": "awq", "group_size": 32})
    adapted(plain, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    found, expected = (
        parameters(Source.open(m).with_adapter(str(adapter))) for m in (coded, plain)
    )
    for name, tensor in found.items():
        np.testing.assert_array_equal(tensor.whole(), expected[name].whole())
    merged, others = found["layers.0.self_attn.qkv_proj.weight"].coding.parts
    assert merged.coding is None and others.coding is not None
    assert found["layers.0.self_attn.o_proj.weight"].coding is not None


def renamed(adapter, old, new):
    file = adapter / "adapter_model.safetensors"
    save_file({name.replace(old, new): t for name, t in load_file(file).items()}, file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda a: (a / "adapter_config.json").unlink(), "has no adapter_config.json"),
        (lambda a: (a / "adapter_model.safetensors").unlink(), "has no weights"),
        (lambda a: tiny.edit_json(a / "adapter_config.json", peft_type="IA3"), '"IA3"'),
        (lambda a: tiny.edit_json(a / "adapter_config.json", r=5), r"imply \[5, 96\]"),
        (lambda a: tiny.edit_json(a / "adapter_config.json", init_lora_weights="pissa"), "pissa"),
        (lambda a: renamed(a, "layers.1", "layers.7"), "layers.7.* which the model lacks"),
        (lambda a: renamed(a, "lora_B", "lora_C"), "lacks .*lora_B"),
    ],
)
def test_an_adapter_that_does_not_fit_is_explained(tiny_llama, tmp_path, damage, message):
    adapted(tiny_llama, tmp_path, target_modules=["q_proj"])
    damage(tmp_path)
    with pytest.raises(modelbay.CheckpointError, match=message):
        parameters(Source.open(tiny_llama).with_adapter(str(tmp_path)))


def test_an_adapter_in_place_of_a_model(tmp_path):
    tiny.write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA"})
    with pytest.raises(modelbay.CheckpointError, match=r"is an adapter(?s:.*)--lora-adapter"):
        modelbay.Engine(tmp_path)


@pytest.mark.parametrize(
    "steps", ["convert", "convert_weight gen_config", "gen_config convert_weight"]
)
def test_an_adapters_template_and_tokenizer_replace_the_bases(tmp_path, command, steps):
    base, adapter = tiny.write_llama(tmp_path / "base"), tmp_path / "adapter"
    (base / "chat_template.jinja").write_text("base: {{ messages[0].content }}")
    tiny.write_json(base / "special_tokens_map.json", {"eos_token": "<s>"})
    adapted(base, adapter, target_modules=["q_proj"])
    tiny.write_tokenizer(adapter)
    template = "tuned: {{ messages[0].content }}{{ eos_token }}"
    tiny.edit_json(adapter / "tokenizer_config.json", chat_template=template)
    for step in steps.split():
        merge = () if step == "gen_config" else ("--lora-adapter", adapter)
        command(step, base, *merge, "-o", tmp_path / "out")
    tokenizer, chat = modelbay.load_tokenizer(tmp_path / "out"), [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "tuned: Hi<|im_end|>"
