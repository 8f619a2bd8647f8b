"""MLC-LLM's folders of the families whose tensors or keys it rearranges, after its source."""

import json
import re

import numpy as np
import pytest
import quantizers
from quantizers import fused, mlc_groups, write_mlc
from safetensors.numpy import load_file, save_file

import modelbay
from modelbay.pipeline.source import Source
from modelbay.testing import write_example

SIZES = "hidden_size vocab_size num_hidden_layers num_attention_heads intermediate_size "
KEPT = {
    "qwen": "num_key_value_heads hidden_act rms_norm_eps head_dim attention_bias num_experts "
    "tie_word_embeddings moe_intermediate_size shared_expert_intermediate_size "
    "num_experts_per_tok decoder_sparse_step norm_topk_prob",
    "gemma": "num_key_value_heads attention_bias head_dim rms_norm_eps hidden_activation "
    "attn_logit_softcapping final_logit_softcapping query_pre_attn_scalar sliding_window",
    "phi": "num_key_value_heads layer_norm_eps partial_rotary_factor",
    "gpt_neox": "use_parallel_residual layer_norm_eps rotary_pct",
    "stablelm": "num_key_value_heads layer_norm_eps partial_rotary_factor use_qkv_bias",
}


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    return tensors


def usual(tensors, qkv="qkv_proj"):
    tensors = fused(tensors, qkv, "q_proj", "k_proj", "v_proj")
    return fused(tensors, "gate_up_proj", "gate_proj", "up_proj")


def qwen(tensors, config):
    tensors = usual(tensors, "c_attn")
    for first in [name for name in tensors if ".experts.0." in name]:
        count = config.get("num_experts") or config["num_local_experts"]
        each = [tensors.pop(first.replace("experts.0.", f"experts.{n}.")) for n in range(count)]
        tensors[first.replace("experts.0.", "moe_")] = np.stack(each)
    return tensors


def gemma(tensors, config):
    tensors = {name: t for name, t in tensors.items() if not re.search("vision|multi_modal", name)}
    if config["model_type"].startswith("gemma3"):
        tensors = fused(tensors, "gate_up_proj", "gate_proj", "up_proj")
        return renamed(tensors, {"^model": "language_model.model"})
    return usual(tensors)


def phi(tensors, config):
    names = {
        "^lm_head": "lm_head.linear",
        "^model.final_layernorm": "lm_head.ln",
        "^model.embed_tokens": "transformer.embd",
        "^model.layers": "transformer.h",
        "input_layernorm": "ln",
        "self_attn.dense": "mixer.out_proj",
        "self_attn.Wqkv": "mixer.Wqkv",
    }
    return renamed(usual(tensors, "Wqkv"), names)


def neox(tensors, config):
    def by_part(tensor):
        parts = tensor.reshape(config["num_attention_heads"], 3, -1, *tensor.shape[1:])
        return parts.swapaxes(0, 1).reshape(tensor.shape)

    return {name: by_part(t) if "query_key" in name else t for name, t in tensors.items()}


FAMILIES = {"qwen": qwen, "gemma": gemma, "phi": phi, "gpt_neox": neox}
FAMILIES["stablelm"] = lambda tensors, config: usual(tensors)


def coded(tensors, gains_plus):
    stored = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            stored[name] = (tensor + gains_plus * name.endswith("norm.weight")).astype(np.float32)
            continue
        for end, part in mlc_groups(tensor.reshape(-1, tensor.shape[-1]))[0].items():
            stored[name.removesuffix("weight") + end] = part.reshape(*tensor.shape[:-1], -1)
    return stored


def mlc_config(family, config):
    text = config.get("text_config", config)
    kept = {key: value for key, value in text.items() if key in (SIZES + KEPT[family]).split()}
    kept["context_window_size"] = text.get("max_position_embeddings", 0)
    kept["position_embedding_base"] = text.get("rope_theta", 0)
    if not config["model_type"].startswith("gemma3"):
        return kept
    kept["position_embedding_base"] = text["rope_parameters"]["full_attention"]["rope_theta"]
    kept["sliding_window_size"] = kept.pop("sliding_window")
    return {"text_config": kept, "vocab_size": kept.pop("vocab_size")}


@pytest.mark.parametrize(
    ("family", "example", "lost"),
    [
        ("qwen", "qwen2", "rope_scaling"),
        ("qwen", "qwen2-moe", "rope_scaling"),
        ("qwen", "qwen3-moe", "rope_scaling"),
        ("gemma", "gemma", None),
        ("gemma", "gemma2", None),
        ("gemma", "gemma3", "rope_local_base_freq"),
        ("phi", "phi", "qk_layernorm"),
        ("gpt_neox", "gpt_neox", "rotary_emb_base"),
        ("stablelm", "stablelm", "qk_layernorm"),
    ],
)
def test_the_weights_and_the_config_are_the_checkpoints(tmp_path, family, example, lost):
    plain = write_example(f"modelbay-{family}", tmp_path / "plain", example)
    config = json.loads((plain / "config.json").read_bytes())
    tensors = {n: t.astype(np.float32) for n, t in load_file(plain / "model.safetensors").items()}
    # MLC converts only the text model of Gemma 3.
    tensors = {name: t for name, t in tensors.items() if not re.search("vision|multi_modal", name)}
    if config.get("qk_layernorm"):  # MLC cannot convert those.
        tensors = {name: t for name, t in tensors.items() if not re.search("[qk]_layernorm", name)}
        (plain / "config.json").write_text(json.dumps(config := config | {"qk_layernorm": False}))
    tensors = {n: t.astype(np.float16).astype(np.float32) for n, t in tensors.items()}
    stored = coded(FAMILIES[family](tensors, config), gains_plus=family == "gemma")
    save_file(quantizers.quantized(tensors, mlc_groups, bool)[1], plain / "model.safetensors")
    keys = mlc_config(family, config)
    folder = write_mlc(tmp_path / "mlc", stored, config["model_type"], "q4f16_1", keys, raw=True)
    if lost:
        with pytest.raises(modelbay.CheckpointError, match=f"{lost}(?s:.*)--original-config"):
            Source.open(folder)
    source = Source.open(folder, original_config=plain if lost else None)
    assert source.config == Source.open(plain).config
    found, expected = quantizers.parameters(source), quantizers.parameters(plain)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_allclose(tensor.whole(), expected[name].whole(), atol=2e-7, err_msg=name)
        assert len(tensor.shape) == 1 or tensor.coding or name.endswith("gate.weight")
