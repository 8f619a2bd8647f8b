"""The arrays that hold one parameter in a converted folder's safetensors."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.errors import CheckpointError
from modelbay.quantization.exponents import HIGHEST, LOWEST
from modelbay.quantization.formats import Format, Quantized, in_groups, whole_groups
from modelbay.quantization.records import from_e8m0, to_e8m0

if TYPE_CHECKING:
    from safetensors import safe_open

_SAFETENSORS_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}
_SAFETENSORS_DTYPES |= {"int8": "I8", "int32": "I32"}
EXPONENTS = ".exponents"
"""The suffix of the entry that holds a matrix's per-row exponents."""


@attrs.frozen
class ParameterEntry:
    """A parameter as the manifest lists it, with the means to encode and read its arrays."""

    name: str
    file: str
    shape: tuple[int, ...]
    format: Format
    group: int
    """How many columns share a scale; 0 for floats."""
    reordered: bool
    """Whether the columns are permuted, as its `order` array says."""
    wide_scales: bool = False
    """Whether to write the scales as float32. The reader accepts float16 and float32."""

    def arrays(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and the shape of each array, by its name in the file."""
        if not self.format.has_codes:
            return {self.name: (self.format.dtype, self.shape)}
        arrays: dict[str, tuple[np.dtype, tuple[int, ...]]] = {
            f"{self.name}.{name}": (np.dtype(field.dtype), (self.shape[0], field.length))
            for name, field in self._fields().items()
        }
        if self.reordered:
            arrays[f"{self.name}.order"] = np.dtype("int32"), self.shape[1:]
        return arrays

    def arrays_of(self, rows: Quantized) -> dict[str, np.ndarray]:
        """Encode a range of rows into each array but `order`."""
        if not self.format.has_codes:
            return {self.name: rows.codes}
        given = rows.arrays()
        return {f"{self.name}.{n}": field.encode(given[n]) for n, field in self._fields().items()}

    def open(self, folder: Path) -> StoredTensor:
        path = folder / self.file
        with _opened(path) as file:
            self._check(file, path)
            order = file.get_tensor(f"{self.name}.order") if self.reordered else None
        if order is not None and not np.array_equal(np.sort(order), np.arange(len(order))):
            raise _damaged(path, f"{self.name}.order is no order of its columns")

        def codes(start: int, stop: int) -> Quantized:
            with _opened(path) as file:
                arrays: dict[str, Any] = {
                    name: field.decode(file.get_slice(f"{self.name}.{name}")[start:stop])
                    for name, field in self._fields().items()
                }
            return Quantized(self.format, group=self.group, **arrays)

        def read(start: int, stop: int) -> np.ndarray:
            if self.format.has_codes:
                values = codes(start, stop).values()
                return values if order is None else values[:, np.argsort(order)]
            with _opened(path) as file:
                whole = not self.shape
                rows = (
                    file.get_tensor(self.name) if whole else file.get_slice(self.name)[start:stop]
                )
            return rows.astype(np.float32, copy=False)

        coding = Coding(self.format, self.group, codes, order) if self.format.has_codes else None
        dtype = "F32" if coding else _SAFETENSORS_DTYPES[self.format.name]
        return StoredTensor(self.name, self.shape, dtype, read, coding)

    def _check(self, file: "safe_open", path: Path) -> None:
        for name, (dtype, shape) in self.arrays().items():
            stored = file.get_slice(name)
            scales = self.format.has_codes and dtype.kind == "f"
            dtypes = ("F16", "F32") if scales else (safetensors_dtype(dtype),)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in dtypes:
                raise _damaged(path, f"{name} is not what the manifest lists")

    def _fields(self) -> dict[str, "_Field"]:
        format, columns = self.format, self.shape[1]
        groups, wide = whole_groups(columns, self.group), self.wide_scales
        fields = {"codes": _bit_stream(columns, format.bits, format.offset, format.dtype)}
        if format.zeros:
            fields["zeros"] = _plain(groups, "int8")
        for name in ("scales", "minimums")[: 1 + format.minimums]:
            if format.scales == "e8m0":
                fields[name] = _Field("uint8", groups, to_e8m0, from_e8m0)
                continue
            count = whole_groups(columns, format.block or self.group)
            floats = _plain(count, "float32" if wide else "float16")
            if format.block:
                offset = -format.scale_range[0] if name == "scales" else 0
                dtype = np.dtype(np.int8 if offset else np.uint8)
                fields[name] = _bit_stream(groups, format.scale_bits, offset, dtype)
            fields[f"block_{name}" if format.block else name] = floats
        return fields


@attrs.frozen
class _Field:
    """How one of the arrays of a `Quantized` is kept in the file."""

    dtype: str
    length: int
    """The number of stored elements in a row."""
    encode: Callable[[np.ndarray], np.ndarray]
    decode: Callable[[np.ndarray], np.ndarray]


def _plain(count: int, dtype: str) -> _Field:
    return _Field(dtype, count, lambda values: values.astype(dtype), lambda values: values)


def _bit_stream(count: int, bits: int, offset: int, dtype: np.dtype) -> _Field:
    """A field that adds `offset` to each value and packs it into `bits` bits.

    Each row is one stream, with the lowest bit first.
    """
    # Eight values fill `bits` bytes, so they can be shifted together in a 64-bit word.
    length, shifts = whole_groups(count * bits, 8), np.arange(8, dtype=np.uint64) * bits

    def encode(values: np.ndarray) -> np.ndarray:
        unsigned = np.ascontiguousarray(values).view(np.uint8) + np.uint8(offset)
        if bits == 8:
            return unsigned
        if bits == 4:
            pairs = in_groups(unsigned, 2)
            return pairs[..., 0] | pairs[..., 1] << 4
        words = np.bitwise_or.reduce(in_groups(unsigned, 8) << shifts, axis=2, keepdims=True)
        return words.view(np.uint8)[..., :bits].reshape(len(values), -1)[:, :length]

    def decode(data: np.ndarray) -> np.ndarray:
        if bits == 4:
            data = np.stack([data & 15, data >> 4], axis=2)
        elif bits < 8:
            words = np.pad(in_groups(data, bits), ((0, 0), (0, 0), (0, 8 - bits))).view(np.uint64)
            data = (words >> shifts).astype(np.uint8) & 2**bits - 1
        return (data.reshape(len(data), -1)[:, :count] - np.uint8(offset)).view(dtype)

    return _Field("uint8", length, encode, decode)


def with_exponents(tensor: StoredTensor, stored: StoredTensor, folder: Path) -> StoredTensor:
    """The matrix with each row multiplied by two to the power of its entry in `stored`."""

    @functools.cache
    def exponents() -> np.ndarray:
        values = stored.whole()
        whole = np.array_equal(values, values.round().clip(LOWEST, HIGHEST))
        if not whole or len(tensor.shape) != 2 or values.shape != tensor.shape[:1]:
            raise _damaged(folder, f"{stored.name} holds no exponents of rows")
        return values.astype(np.int8)

    def read(start: int, stop: int) -> np.ndarray:
        return np.ldexp(tensor.read(start, stop), exponents()[start:stop, None])

    def read_codes(start: int, stop: int) -> Quantized:
        assert coding is not None
        return attrs.evolve(coding.read(start, stop), exponents=exponents()[start:stop])

    coding = tensor.coding if isinstance(tensor.coding, Coding) else None
    return attrs.evolve(tensor, read=read, coding=coding and attrs.evolve(coding, read=read_codes))


def safetensors_dtype(dtype: np.dtype) -> str:
    return _SAFETENSORS_DTYPES[dtype.name]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["safe_open"]:
    """Open a safetensors file for one read: a lasting mmap would keep all of it resident."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, str(error)) from error


def _damaged(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is cut off or damaged ({cause:.300}). Copy or convert it again."
    )
