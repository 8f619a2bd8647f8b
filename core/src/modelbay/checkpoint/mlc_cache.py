"""The weights in a folder that MLC-LLM converted: shards of raw bytes, and their JSON index."""

import math
from pathlib import Path

import attrs
import numpy as np

from modelbay.checkpoint import limits
from modelbay.checkpoint.quantized.declared import AWQ
from modelbay.checkpoint.quantized.float8 import FORMATS, float8_matrix
from modelbay.checkpoint.quantized.integers import join_integers
from modelbay.checkpoint.quantized.parts import damaged, take, unpack
from modelbay.checkpoint.tensors import (
    DTYPES,
    FLOAT_DTYPES,
    Coding,
    StoredTensor,
    mapped_tensor,
    numpy_dtype,
)
from modelbay.errors import CheckpointError
from modelbay.plugin import Settings
from modelbay.quantization.formats import E4M3, INT4, Format, Quantized

_SAFETENSORS_DTYPES = {name: spelling for spelling, name in DTYPES.items()}
_SAFETENSORS_DTYPES |= {"e4m3_float8": "F8_E4M3", "e5m2_float8": "F8_E5M2"}
_GROUP_WORDS = 4
"""The 32-bit words that hold one group's codes."""


def records(listing: Settings) -> list[Settings]:
    """The `records` of an object: the shards of the whole index, or the tensors of a shard."""
    values = listing.values.get("records")
    if not isinstance(values, list) or not all(isinstance(each, dict) for each in values):
        raise listing.error("records", "it must be a list of objects")
    return [Settings(each, listing.source) for each in values]


def shape_of(record: Settings) -> tuple[int, ...]:
    shape = record.numbers("shape")
    if any(size < 1 or size != int(size) for size in shape):
        raise record.error("shape", "it must hold whole numbers above 0")
    limits.check_tensor(record.text("name"), sizes := tuple(map(int, shape)), record.source)
    return sizes


def open_record(shard: Path, record: Settings) -> StoredTensor:
    name, shape = record.text("name"), shape_of(record)
    dtype = _SAFETENSORS_DTYPES[record.choice("dtype", _SAFETENSORS_DTYPES)]
    if record.choice("format", ("raw", "f32-to-bf16")) != "raw" and dtype == "F32":
        dtype = "BF16"
    size, offset = math.prod(shape) * numpy_dtype(dtype).itemsize, int(record.number("byteOffset"))
    if record.size("nbytes") != size:
        raise record.error("nbytes", f"that is not the size of {name}")
    if not 0 <= offset <= shard.stat().st_size - size:
        raise CheckpointError(f"{shard} is cut off: it lacks {name}. Download it again.")
    return mapped_tensor(name, shape, dtype, shard, offset)


def join_mlc(tensors: dict[str, StoredTensor], quantization: str, format: Format) -> None:
    """Replace each `q_weight` and its `q_scale` by a `weight`."""
    if quantization == AWQ.name:
        return join_integers(tensors, AWQ)
    for name, tensor in tensors.items():
        if name.endswith((".q_weight", ".q_scale")) and len(tensor.shape) == 3:
            tensors[name] = _stacked(tensor)
    for layer in [name.removesuffix("q_weight") for name in tensors if name.endswith(".q_weight")]:
        if format.is_float8:
            tensors.pop(f"{layer}q_calibration_scale", None)  # For rounding the activations.
            codes = take(tensors, f"{layer}q_weight", FORMATS)
            scaled = format == E4M3
            scale = take(tensors, f"{layer}q_scale", FLOAT_DTYPES, 1) if scaled else None
            tensors[f"{layer}weight"] = float8_matrix(codes, scale)
        elif format.has_codes:
            words = take(tensors, f"{layer}q_weight", ("U32",))
            scales = take(tensors, f"{layer}q_scale", FLOAT_DTYPES)
            tensors[f"{layer}weight"] = _grouped(words, scales, format)


def _stacked(experts: StoredTensor) -> StoredTensor:
    """Flatten [experts, rows, columns] into one matrix, with one expert's rows after another."""
    shape = math.prod(experts.shape[:2]), experts.shape[2]
    return attrs.evolve(experts, shape=shape, raw=lambda: experts.array().reshape(shape))


def _grouped(words: StoredTensor, scales: StoredTensor, format: Format) -> StoredTensor:
    """A matrix in MLC's 3-bit or 4-bit group quantization, from its packed codes and scales."""
    transposed = words.shape[0] != scales.shape[0]  # As in linear layers of a `_0` quantization.
    rows, count = scales.shape[:: -1 if transposed else 1]
    if words.shape[:: -1 if transposed else 1] != (rows, count * _GROUP_WORDS):
        raise damaged(words.name, "does not fit its scales")
    zero_point = 2 ** (format.bits - 1) - 1

    def rows_of(tensor: StoredTensor, start: int, stop: int) -> np.ndarray:
        return (tensor.array().T if transposed else tensor.array())[start:stop]

    def read(start: int, stop: int) -> Quantized:
        packed = rows_of(words, start, stop)
        if format == INT4:
            codes = unpack(packed, 4)
        else:  # Ten to a word, which leaves two bits over.
            fields = [(packed >> shift & 7).astype(np.uint8) for shift in range(0, 30, 3)]
            codes = np.stack(fields, axis=2).reshape(len(packed), -1)
        if codes.max() > 2 * zero_point:
            raise damaged(words.name, "holds a code that MLC never writes")
        dtype = np.float16 if scales.dtype == "F16" else np.float32
        own = np.array(rows_of(scales, start, stop), dtype, order="C")
        return Quantized(format, codes.view(np.int8) - np.int8(zero_point), own)

    shape, coding = (rows, count * format.group), Coding(format, format.group, read)
    tensor = StoredTensor(words.name, shape, scales.dtype, lambda *r: read(*r).values(), coding)
    return attrs.evolve(tensor, padding=format.group - 1)
