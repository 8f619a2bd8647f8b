"""The small Llama as a GGUF file. The gguf package writes it and names its tensors."""

import json

import gguf
import numpy as np
import tiny
from safetensors.numpy import load_file, save_file

TYPES = gguf.GGMLQuantizationType
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
"""For the types whose blocks have 256 weights."""


def random_blocks(shape, kind, seed=0):
    """Bytes of any type, whose weights are finite and of about the size 0.05."""
    random, size = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[kind][1]
    shape = gguf.quant_shape_to_byte_shape(shape, kind)
    pool = random.integers(0, 256, (20000, size), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(pool, kind)).max(axis=1)
    pool = pool[(largest > 0.02) & (largest < 0.2)]
    return pool[random.integers(0, len(pool), shape[0] * shape[1] // size)].reshape(shape)


def _paired(weight, size):
    """The converter puts the two rows that rope turns together side by side."""
    return weight.reshape(-1, 2, size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _unpaired(weight, size):
    return weight.reshape(-1, size // 2, 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def write_pair(folder, kinds=None, *, change=None, architecture="llama", parts=0, **sizes):
    """The file, and a checkpoint with the same values. `kinds` maps a word in the names of some
    matrices to their type. `change(writer)` adds keys or tensors."""
    plain = tiny.write_llama(folder / "plain", **sizes)
    config, tensors = tiny.LLAMA | sizes, load_file(plain / "model.safetensors")
    (file := folder / "gguf" / "model.gguf").parent.mkdir()
    each = -(-len(tensors) // parts) if parts else 0
    writer = gguf.GGUFWriter(file, architecture, split_max_tensors=each)
    _add_keys(writer, config, json.loads((plain / "tokenizer.json").read_bytes()))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for seed, (name, values) in enumerate(list(tensors.items())):
        theirs, rotated = names.get_name(name, [".weight"]), "q_proj" in name or "k_proj" in name
        kind = next((TYPES[k] for word, k in (kinds or {}).items() if word in theirs), None)
        if kind is None or values.ndim == 1:
            values = values.astype(np.float32)
            writer.add_tensor(theirs, _paired(values, config["head_dim"]) if rotated else values)
            continue
        if kind == TYPES.F16:
            data = values.astype(np.float16).view(np.uint8)
        else:
            data = random_blocks(values.shape, kind, seed)
        writer.add_tensor(theirs, data, raw_dtype=kind)
        values = gguf.dequantize(data, kind)
        tensors[name] = np.ascontiguousarray(
            _unpaired(values, config["head_dim"]) if rotated else values
        )
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(tensors, plain / "model.safetensors")
    return min(file.parent.iterdir()), plain


def _add_keys(writer, config, tokenizer):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)[:256] + tiny.SPECIAL
    padding = [f"[PAD{n}]" for n in range(len(tokens), config["vocab_size"])]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(
        [kinds.NORMAL] * 256 + [kinds.CONTROL] * 3 + [kinds.UNUSED] * len(padding)
    )
    writer.add_bos_token_id(256)
    writer.add_eos_token_id(tiny.END)
    writer.add_chat_template(tiny.TEMPLATE)
