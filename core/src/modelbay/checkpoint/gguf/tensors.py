"""A GGUF file's tensors, under the names that most of transformers' decoders give them."""

import math
import re
from collections.abc import Iterable, Mapping

import attrs
import gguf
import numpy as np

from modelbay.checkpoint import limits
from modelbay.checkpoint.gguf.blocks import BLOCK_TYPES
from modelbay.checkpoint.gguf.header import TensorInfo
from modelbay.checkpoint.rows import from_runs
from modelbay.checkpoint.tensors import FLOAT_DTYPES, Coding, StoredTensor, mapped_tensor
from modelbay.errors import CheckpointError
from modelbay.quantization.exponents import round_in_range
from modelbay.quantization.formats import INT5, Format, Quantized
from modelbay.quantization.rounding import round_nearest

ROUNDED_TO = INT5
"""The format for types without kernels. They have about 4 bits or fewer, so little is lost."""
_EXPERTS = "_exps"
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_BLOCK = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{
        f"ffn_{part}{suffix}": f"{module}.{part}_proj"
        for part in ("gate", "up", "gate_up", "down")
        for suffix, module in (
            ("", "mlp"),
            ("_shexp", "mlp.shared_expert"),
            (_EXPERTS, "mlp.experts"),
        )
    },
}


def named_tensors(infos: Iterable[TensorInfo], layers: int) -> dict[str, StoredTensor]:
    """The tensors by transformers' names. A name without a known equivalent is kept.

    Blocks past `layers` are a draft head, and are left out. Experts, and any other quantized stack,
    are flattened into one matrix.
    """
    tensors: dict[str, StoredTensor] = {}
    for info in infos:
        block = re.fullmatch(r"blk\.(\d{1,9})\.(.*)", info.name)
        if block and int(block[1]) >= layers:
            continue
        stem, dot, rest = (block[2] if block else info.name).partition(".")
        usual = _IN_BLOCK if block else _NAMES
        name = (f"model.layers.{block[1]}." if block else "") + usual.get(stem, stem) + dot + rest
        is_coded_stack = len(info.shape) == 3 and info.kind.name not in FLOAT_DTYPES
        if stem.endswith(_EXPERTS) or is_coded_stack:
            info = attrs.evolve(info, shape=(math.prod(info.shape[:2]), *info.shape[2:]))
        tensors[name] = attrs.evolve(open_tensor(info), outputs_first=stem in usual)
    return tensors


def format_of(info: TensorInfo) -> Format | None:
    """The weight format that a tensor runs in; `None` for floats."""
    if info.kind.name in FLOAT_DTYPES:
        return None
    return BLOCK_TYPES[info.kind.name].format if runs_natively(info) else ROUNDED_TO


def runs_natively(info: TensorInfo) -> bool:
    """Whether the tensor runs as it is stored, without requantization."""
    return info.kind.name in FLOAT_DTYPES or info.kind.name in BLOCK_TYPES


def open_tensor(info: TensorInfo) -> StoredTensor:
    if (format := format_of(info)) is None:
        return mapped_tensor(info.name, info.shape, info.kind.name, info.file, info.offset)
    in_bytes = gguf.quant_shape_to_byte_shape(info.shape, info.kind)
    packed = mapped_tensor(info.name, in_bytes, "U8", info.file, info.offset).array

    def read(start: int, stop: int) -> np.ndarray:
        try:
            if len(info.shape) == 1:
                return gguf.dequantize(packed(), info.kind)[start:stop]
            return gguf.dequantize(packed()[start:stop], info.kind)
        except NotImplementedError as error:
            raise CheckpointError(
                f"The tensor {info.name} has the type {info.kind.name}, which the gguf package "
                "cannot decode. Choose a file of another type, such as Q4_K_M."
            ) from error

    def read_codes(start: int, stop: int) -> Quantized:
        if runs_natively(info):
            return BLOCK_TYPES[info.kind.name].read(packed()[start:stop])
        return round_in_range(read(start, stop), format, lambda rows: round_nearest(rows, format))

    coding = Coding(format, format.group, read_codes) if len(info.shape) == 2 else None
    return StoredTensor(info.name, info.shape, "F32", read, coding)


def split_experts(
    tensors: Mapping[str, StoredTensor], infos: Iterable[TensorInfo]
) -> dict[str, StoredTensor]:
    """Split each layer's experts, one tensor in GGUF, into one each as in most checkpoints."""
    counts = {each.name: each.shape[0] for each in infos if f"{_EXPERTS}." in each.name}
    apart = {}
    for name, tensor in tensors.items():
        before, found, after = name.partition(".experts.")
        if not found or tensor.name not in counts:
            apart[name] = tensor
            continue
        if (count := counts[tensor.name]) > limits.EXPERTS:
            raise limits.exceeded(tensor.name, limits.EXPERTS, "experts")
        size = tensor.shape[0] // count
        for number in range(count):
            rows = from_runs(tensor, [(tensor, number * size, size)])
            apart[f"{before}.experts.{number}.{after}"] = rows
        if len(apart) > limits.TENSORS:
            raise limits.exceeded("The file", limits.TENSORS, "tensors")
    return apart
