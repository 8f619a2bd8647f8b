"""Helpers that validate and unpack the tensors of a quantized matrix."""

from collections.abc import Collection

import numpy as np

from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import CheckpointError

WORDS = ("I32", "U32")


def damaged(name: str, fault: str) -> CheckpointError:
    return CheckpointError(
        f"The quantized tensor {name} {fault}. Check that the config files belong to these "
        "weights, and that the download is complete."
    )


def take(
    tensors: dict[str, StoredTensor], name: str, dtypes: Collection[str], axes: int | None = 2
) -> StoredTensor:
    """Remove and return a required tensor, after checking its dtype and its number of axes."""
    if (tensor := tensors.pop(name, None)) is None:
        raise damaged(name, "is missing")
    if tensor.dtype not in dtypes or axes not in (None, len(tensor.shape)) or 0 in tensor.shape:
        raise damaged(name, f"cannot be {tensor.dtype} {list(tensor.shape)}")
    return tensor


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpack each row, a stream of `bits`-bit values with the lowest bit first, into uint8."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = [data >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=2).reshape(len(data), -1)
    stream = np.unpackbits(data, axis=1, count=data.shape[1] * 8 // bits * bits, bitorder="little")
    stream = stream.reshape(len(data), -1, bits)
    return np.packbits(stream, axis=2, bitorder="little")[..., 0]
