"""AWQ and GPTQ: unsigned codes packed into words, with a scale and a zero point for each group."""

from collections.abc import Callable

import attrs
import numpy as np

from modelbay.checkpoint.quantized.declared import DeclaredQuantization, unsupported
from modelbay.checkpoint.quantized.parts import WORDS, damaged, take, unpack
from modelbay.checkpoint.tensors import FLOAT_DTYPES, Coding, StoredTensor
from modelbay.quantization.formats import (
    GROUP,
    INT4,
    INT4_ZEROS,
    INT8,
    Format,
    Quantized,
    whole_groups,
)

Rows = Callable[[int, int], np.ndarray]
"""Reads the values for the outputs from `start` to `stop`."""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The position of each of eight outputs within their 32-bit word."""


def join_integers(tensors: dict[str, StoredTensor], declared: DeclaredQuantization) -> None:
    """Replace each `qweight`, with its scales, zero points and `g_idx`, by a `weight`."""
    for layer in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, zeros = (take(tensors, f"{layer}.{part}", WORDS) for part in ("qweight", "qzeros"))
        scales = take(tensors, f"{layer}.scales", FLOAT_DTYPES)
        if declared.method == "awq":
            matrix = _awq(words, zeros, scales, declared)
        else:
            listed = f"{layer}.g_idx" in tensors or declared.activation_order
            groups = take(tensors, f"{layer}.g_idx", ("I32", "I64"), 1) if listed else None
            matrix = _gptq(words, zeros, scales, groups, declared)
        if tensors.setdefault(f"{layer}.weight", matrix) is not matrix:
            raise damaged(words.name, "is there as floats too")
        # Early quantizers gave every layer a bias, of zeros if the model has none.
        if (bias := tensors.get(f"{layer}.bias")) and not bias.whole().any():
            tensors[bias.name] = attrs.evolve(bias, spare=True)
    if scaled := next((name for name in tensors if name.endswith(".scales")), None):
        raise unsupported(f"{declared.method.upper()} with scaled activations ({scaled})")


def _awq(
    words: StoredTensor, zeros: StoredTensor, scales: StoredTensor, declared: DeclaredQuantization
) -> StoredTensor:
    """An AWQ matrix. Its codes are [inputs, outputs / 8], and its zeros [groups, outputs / 8]."""
    count, outputs = scales.shape
    if words.shape[1] * 8 != outputs or zeros.shape != (count, words.shape[1]):
        raise damaged(words.name, "does not fit its scales and zero points in AWQ's layout")

    def rows_of(tensor: StoredTensor) -> Rows:
        def read(start: int, stop: int) -> np.ndarray:
            packed = tensor.array()[:, start // 8 : whole_groups(stop, 8)]
            fields = unpack(packed, 4).reshape(len(packed), -1, 8)[..., _AWQ_PLACES]
            return fields.reshape(len(packed), -1).T[start % 8 :][: stop - start]

        return read

    groups = _even_groups(words.name, words.shape[0], count, declared.group)
    return grouped_matrix(words.name, rows_of(words), rows_of(zeros), scales, groups, INT4_ZEROS, 4)


def _gptq(
    words: StoredTensor,
    zeros: StoredTensor,
    scales: StoredTensor,
    listed: StoredTensor | None,
    declared: DeclaredQuantization,
) -> StoredTensor:
    """A GPTQ matrix. Its codes are packed along the inputs, and its zeros along the outputs."""
    count, outputs = scales.shape
    bits, rest = divmod(zeros.shape[1] * 32, outputs)  # Layers may differ from the config.
    fits = not rest and bits in (2, 3, 4, 8) and words.shape[0] * 32 % bits == 0
    if not fits or words.shape[1] != outputs or zeros.shape[0] != count:
        raise damaged(words.name, "does not fit its scales and zero points in GPTQ's layout")
    inputs = words.shape[0] * 32 // bits
    if listed is None:
        groups = _even_groups(words.name, inputs, count, declared.group)
    else:
        groups = np.array(listed.array(), np.int32)
        if len(groups) != inputs or groups.min() < 0 or groups.max() >= count:
            raise damaged(listed.name, f"does not put {inputs} inputs into {count} groups")

    def codes(start: int, stop: int) -> np.ndarray:
        return unpack(words.array()[:, start:stop].T, bits)

    def zero_points(start: int, stop: int) -> np.ndarray:
        first = start // 32  # Whatever the bits, 32 outputs fill whole words.
        packed = zeros.array()[:, first * bits : whole_groups(stop, 32) * bits].view(np.uint32)
        if declared.lowered_zeros == "by word" and bits != 3:
            fields = unpack(packed + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
        else:
            fields = unpack(packed, bits) + np.uint8(declared.lowered_zeros != "no") & 2**bits - 1
        return fields.T[start - first * 32 : stop - first * 32]

    symmetric = declared.symmetric and bool((zero_points(0, outputs) == 2 ** (bits - 1)).all())
    formats = (None, INT8) if bits == 8 else (INT4_ZEROS, INT4)
    return grouped_matrix(words.name, codes, zero_points, scales, groups, formats[symmetric], bits)


def _even_groups(name: str, inputs: int, count: int, size: int) -> np.ndarray:
    if whole_groups(inputs, size or inputs) != count:
        raise damaged(name, f"has {count} groups, not groups of {size or inputs} inputs")
    return np.arange(inputs, dtype=np.int32) // (size or inputs)


def grouped_matrix(
    name: str,
    codes: Rows,
    zeros: Rows,
    scales: StoredTensor,
    groups: np.ndarray,
    format: Format | None,
    bits: int,
) -> StoredTensor:
    """A matrix with the values `(codes - zeros) * scales`. `groups` has each input's group.

    The kernels take the columns sorted by group. Without a `format`, or if the kernels cannot run
    such groups, the matrix is read only as floats.
    """
    inputs, size = len(groups), max(1, int(np.count_nonzero(groups == 0)))
    order = np.argsort(groups, kind="stable") if (np.diff(groups) < 0).any() else None
    even = np.array_equal(np.sort(groups), np.arange(inputs) // size)
    even = even and whole_groups(inputs, size) == scales.shape[0]

    def read(start: int, stop: int) -> np.ndarray:
        values = codes(start, stop).astype(np.float32, order="C") - zeros(start, stop)[:, groups]
        return values * scales.array()[:, start:stop].T.astype(np.float32)[:, groups]

    def signed(values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values - np.uint8(2 ** (bits - 1))).view(np.int8)

    def read_codes(start: int, stop: int) -> Quantized:
        rows, dtype = codes(start, stop), np.float16 if scales.dtype == "F16" else np.float32
        assert format is not None
        return Quantized(
            format,
            signed(rows if order is None else rows[:, order]),
            np.array(scales.array()[:, start:stop].T, dtype, order="C"),
            size,
            signed(zeros(start, stop)) if format == INT4_ZEROS else None,
        )

    fits = even and (size % GROUP == 0 or size == inputs)
    coding = Coding(format, size, read_codes, order) if format and fits else None
    shape = scales.shape[1], inputs
    return StoredTensor(name, shape, scales.dtype, read, coding, outputs_first=True)
