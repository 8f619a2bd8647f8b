"""The integer forms of compressed-tensors: signed codes, as bytes or packed into words."""

import attrs
import numpy as np

from modelbay.checkpoint.quantized.integers import Rows, grouped_matrix
from modelbay.checkpoint.quantized.parts import WORDS, damaged, take, unpack
from modelbay.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from modelbay.quantization.formats import INT4, INT4_ZEROS, INT8, whole_groups


def join_compressed(tensors: dict[str, StoredTensor]) -> None:
    """Replace each integer matrix and its scales by a `weight`. Layers may differ in format."""
    for name, tensor in list(tensors.items()):
        layer, _, part = name.rpartition(".")
        if part == "weight_packed" or (part == "weight" and tensor.dtype == "I8"):
            matrix = _matrix(tensors, f"{layer}.weight", packed=part == "weight_packed")
            if tensors.setdefault(f"{layer}.weight", matrix) is not matrix:
                raise damaged(name, "is there as floats too")


def _matrix(tensors: dict[str, StoredTensor], name: str, *, packed: bool) -> StoredTensor:
    stored = take(tensors, f"{name}_packed", WORDS) if packed else take(tensors, name, ["I8"])
    (outputs, inputs), bits = stored.shape, 8
    if packed:
        shape = take(tensors, f"{name}_shape", ("I32", "I64"), 1).array()[:3].tolist()
        fitting = [n for n in (4, 8, 2, 3, 5, 6, 7) if whole_groups(shape[-1] * n) == inputs]
        if len(shape) != 2 or shape[0] != outputs or not fitting:
            raise damaged(stored.name, f"cannot hold a matrix of {shape}")
        inputs, bits = shape[1], fitting[0]

    def codes(start: int, stop: int) -> np.ndarray:
        rows = stored.array()[start:stop]
        return unpack(rows, bits)[:, :inputs] if packed else _unsigned(rows, bits)

    scales = take(tensors, f"{name}_scale", FLOAT_DTYPES, None)
    count = scales.shape[1] if len(scales.shape) == 2 else 1
    if len(scales.shape) > 2 or scales.shape[:1] not in ((), (1,), (outputs,)) or inputs % count:
        raise damaged(
            stored.name, f"is {[outputs, inputs]}, which {list(scales.shape)} scales miss"
        )
    groups = np.arange(inputs, dtype=np.int32) // (inputs // count)
    if f"{name}_g_idx" in tensors:
        listed = np.array(take(tensors, f"{name}_g_idx", ("I32", "I64"), 1).array(), np.int32)
        if listed.max() >= 0:  # Otherwise g_idx was never filled in.
            if len(listed) != inputs or listed.min() < 0 or listed.max() >= count:
                raise damaged(stored.name, f"does not put {inputs} inputs into {count} groups")
            groups = listed
    zeros = _zero_points(tensors, f"{name}_zero_point", (outputs, count), bits)
    symmetric = bool((zeros(0, outputs) == 2 ** (bits - 1)).all())
    format = ((INT4_ZEROS, INT4) if bits <= 4 else (None, INT8))[symmetric]
    by_group = attrs.evolve(
        scales,
        shape=(count, outputs),
        raw=lambda: np.broadcast_to(scales.array().reshape(-1, count), (outputs, count)).T,
    )
    return grouped_matrix(stored.name, codes, zeros, by_group, groups, format, bits)


def _zero_points(
    tensors: dict[str, StoredTensor], name: str, shape: tuple[int, int], bits: int
) -> Rows:
    """A reader of unsigned zero points. Packed ones are packed along the outputs."""
    if name not in tensors:
        points = np.broadcast_to(np.uint8(2 ** (bits - 1)), shape)
        return lambda start, stop: points[start:stop]
    stored = take(tensors, name, ("I8", *WORDS), None)
    packed = stored.dtype != "I8"
    allowed = [(whole_groups(shape[0] * bits), shape[1])] if packed else [(), (1,), (1, 1), shape]
    if stored.shape not in allowed:
        raise damaged(name, f"cannot be {stored.dtype} {list(stored.shape)}")

    def read(start: int, stop: int) -> np.ndarray:
        if not packed:
            return _unsigned(np.broadcast_to(stored.array(), shape)[start:stop], bits)
        first = start // 32  # Whatever the bits, 32 outputs fill whole words.
        fields = unpack(stored.array()[first * bits : whole_groups(stop) * bits].T, bits)
        return fields.T[start - first * 32 : stop - first * 32]

    return read


def _unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    return values.astype(np.uint8) + np.uint8(2 ** (bits - 1))
