"""Writers of other programs' formats, after their source. None uses modelbay's code.

Each quantizer takes a matrix [outputs, inputs], and gives its tensors by the ends of their names
and the values that they stand for.
"""

import contextlib
import io

import ml_dtypes
import numpy as np
import tiny

from modelbay.imports import without_tvm_extras
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.schemes import choose_scheme
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.tensors import parameter_tensors


def _words(codes, bits):
    """Along the last axis, lowest bits first. At 3 bits some codes straddle two words."""
    size = codes.shape[1] * bits // 8
    rows = (sum(int(c) << bits * n for n, c in enumerate(row)) for row in codes)
    data = b"".join(row.to_bytes(size, "little") for row in rows)
    return np.frombuffer(data, "<i4").reshape(len(codes), -1).copy()


def _rounded(weight, bits, groups, symmetric):
    """The codes, and the scales and zero points by [output, group]."""
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([part.min(1) for part in parts], 1).clip(None, 0)
    high = np.stack([part.max(1) for part in parts], 1).clip(0, None)
    top = 2**bits - 1
    scales = ((2 * np.maximum(high, -low) if symmetric else high - low) / top).astype(np.float16)
    zeros = np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).astype(int)
    zeros[0, 0] *= symmetric  # GPTQ's first format has to store this one as -1.
    codes = np.rint(weight / scales[:, groups] + zeros[:, groups]).clip(0, top).astype(int)
    values = (codes - zeros[:, groups]).astype(np.float32) * scales[:, groups]
    return codes, scales, zeros, values


def awq(weight, group=32):
    """AutoAWQ's GEMM layout."""
    codes, scales, zeros, values = _rounded(weight, 4, np.arange(weight.shape[1]) // group, False)
    order = np.arange(len(weight)).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    packed = {"qweight": _words(codes[order].T, 4), "qzeros": _words(zeros[order].T, 4)}
    return packed | {"scales": scales.T.copy()}, values


def gptq(weight, bits=4, group=32, sym=True, desc_act=False, writer="autogptq"):
    """`writer` is `autogptq`, `gptqmodel` or `v2`, which differ in the zero points."""
    groups = np.arange(weight.shape[1]) // (group if group > 0 else weight.shape[1])
    if desc_act:  # The order follows the inputs, so matrices that share those share it.
        groups = np.random.default_rng(len(groups)).permutation(groups)
    codes, scales, zeros, values = _rounded(weight, bits, groups, sym)
    qzeros = _words((zeros.T - (writer == "autogptq")) % 2**bits, bits)
    if writer == "gptqmodel":
        qzeros -= _words(np.ones_like(zeros.T), bits)
    packed = {"qweight": _words(codes, bits).T.copy(), "qzeros": qzeros}
    return packed | {"scales": scales.T.copy(), "g_idx": groups.astype(np.int32)}, values


def mlc_groups(weight, bits=4, turned=False, dtype=np.float16):
    size, each, top = (32, 8, 7) if bits == 4 else (40, 10, 3)
    rows, columns = weight.shape
    groups = np.pad(weight, ((0, 0), (0, -columns % size))).reshape(rows, -1, size)
    scales = np.abs(groups).max(2) / top
    scales = scales.astype(np.float16 if dtype == np.float16 else ml_dtypes.bfloat16).astype(dtype)
    codes = np.rint(groups / scales[..., None].astype("f4") + top).clip(0, 2 * top)
    values = ((codes - top) * scales[..., None].astype("f4")).reshape(rows, -1)[:, :columns]
    codes = codes.reshape(rows, -1).astype(np.uint32)
    codes[:, columns:] = 0
    words = (codes.reshape(rows, -1, each) << np.arange(each, dtype="u4") * bits).sum(2, "u4")
    pair = {"q_weight": words, "q_scale": scales}
    return {end: t.T.copy() if turned else t for end, t in pair.items()}, values


def quantized(tensors, quantizer, chosen=lambda name: name.endswith("_proj.weight")):
    """A checkpoint's tensors, and the same model's in float32. The others become float16."""
    stored, plain = {}, {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and chosen(name):
            parts, values = quantizer(tensor)
            stored |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        else:
            stored[name] = values = tensor.astype(np.float16)
        plain[name] = np.ascontiguousarray(values, np.float32)
    return stored, plain


def write_pair(folder, quantizer, declared, tensors=None):
    """The small Llama as a quantizer saves it, and with the same values as floats."""
    stored, plain = quantized(tensors or tiny.llama_tensors(tiny.LLAMA), quantizer)
    coded = tiny.write_llama(folder / "coded", stored, quantization_config=declared)
    return coded, tiny.write_llama(folder / "plain", plain)


def write_mlc(folder, tensors, model_type, quantization, model_config, raw=False, **chat_config):
    """The shards are written by TVM's own function, which MLC-LLM calls."""
    with without_tvm_extras():
        from tvm.contrib import tvmjs

    with contextlib.redirect_stdout(io.StringIO()):
        encoding = "raw" if raw else "f32-to-bf16"
        tvmjs.dump_tensor_cache(tensors, str(folder), encoding, shard_cap_mb=0.03)
    about = {"version": "0.1.0", "model_type": model_type, "quantization": quantization}
    unused = {"sliding_window_size": -1, "attention_sink_size": -1, "tensor_parallel_shards": 1}
    deployment = {"prefill_chunk_size": 8192, "tensor_parallel_shards": 1, "max_batch_size": 128}
    chat_config = about | unused | {"model_config": model_config | deployment} | chat_config
    tiny.write_json(folder / "mlc-chat-config.json", chat_config)
    tiny.write_tokenizer(folder)
    return folder


def parameters(source):
    """The tensors that reach the quantizer, or the kernels if they have codes."""
    source = source if isinstance(source, Source) else Source.open(source).fetched(weights=True)
    name = None if source.folder.stored_scheme() else "q0f32"
    return parameter_tensors(source, choose_scheme(source, name), list_parameters(source))


def assert_same_weights(model, plain):
    """Exactly, as floats and as codes, whole and in part. Gives the formats of the codes."""
    found, expected = parameters(model), parameters(plain)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        values = expected[name].whole()
        np.testing.assert_array_equal(tensor.whole(), values, name)
        if coding := tensor.coding:
            ordered = values if coding.order is None else values[:, coding.order]
            for start, stop in ((0, len(values)), (3, len(values) - 5)):
                np.testing.assert_array_equal(tensor.read(start, stop), values[start:stop], name)
                np.testing.assert_array_equal(
                    coding.read(start, stop).values(), ordered[start:stop]
                )
    return {str(tensor.coding.format) for tensor in found.values() if tensor.coding}


def fused(tensors, name, *parts):
    """Each layer's `parts` as one matrix."""
    tensors = dict(tensors)
    for first in [each for each in tensors if f".{parts[0]}." in each]:
        rows = [tensors.pop(first.replace(parts[0], part)) for part in parts]
        tensors[first.replace(parts[0], name)] = np.concatenate(rows)
    return tensors


MLC_LLAMA = {
    **{key: value for key, value in tiny.LLAMA.items() if "size" in key or key.startswith("num")},
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "position_embedding_base": 10000,
    "rope_scaling": {"rope_type": "default"},  # MLC writes null, which leaves it open.
    "context_window_size": 1024,
}


def write_mlc_llama(
    folder, quantization="q4f16_1", quantizer=mlc_groups, embeddings=mlc_groups, **chat
):
    """The small Llama as MLC-LLM converts it, and with the same values as floats."""
    tensors = fused(tiny.llama_tensors(tiny.LLAMA), "qkv_proj", "q_proj", "k_proj", "v_proj")
    tensors = fused(tensors, "gate_up_proj", "gate_proj", "up_proj")
    embedding = {name: tensors.pop(name) for name in ["model.embed_tokens.weight"]}
    coded_head = embeddings is not None
    stored, plain = quantized(tensors, quantizer, lambda name: coded_head or "lm_head" not in name)
    for whole, part in zip(
        (stored, plain), quantized(embedding, embeddings, lambda _: embeddings), strict=True
    ):
        whole |= part
    chat.setdefault("eos_token_id", tiny.END)
    write_mlc(folder / "mlc", stored, "llama", quantization, MLC_LLAMA, **chat)
    return folder / "mlc", tiny.write_llama(folder / "plain", plain)
