"""Reads a GGUF file's metadata keys and its list of tensors."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import attrs
import gguf
import numpy as np
from numpy.typing import DTypeLike

from modelbay.checkpoint import limits
from modelbay.checkpoint.files import read_start
from modelbay.errors import CheckpointError
from modelbay.json_types import Json

_LENGTH = struct.Struct("<Q")
_Kind = gguf.GGUFValueType


@attrs.frozen
class TensorInfo:
    name: str
    kind: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    """The shape in NumPy's order, with the inputs last. The file lists the axes in reverse."""
    file: Path
    offset: int


@attrs.frozen
class Header:
    keys: Mapping[str, Json]
    tensors: list[TensorInfo]


def read_header(file: Path) -> Header:
    if read_start(file, 64)[:4] != b"GGUF":
        raise CheckpointError(f"{file} does not begin as a GGUF file does. Download it again.")
    try:
        reader = _BoundedReader(file)
        keys = {name: reader.value_of(field) for name, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise _unreadable(file, error) from error
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise CheckpointError(f"{file} is for a big-endian machine. Use the ordinary GGUF file.")
    tensors = []
    for each in reader.tensors:
        limits.check_tensor(each.name, shape := tuple(each.shape[::-1].tolist()), file)
        if not shape or not all(shape):
            raise _unreadable(file, ValueError(f"{each.name} is empty"))
        tensors.append(TensorInfo(each.name, each.tensor_type, shape, file, each.data_offset))
    return Header(keys, tensors)


def _unreadable(file: Path, error: Exception) -> CheckpointError:
    if "GGMLQuantizationType" in str(error):
        return CheckpointError(
            f"{file} has a type of tensor that the gguf package does not know ({error}). It is "
            "damaged, or from a fork of llama.cpp. Choose another type, such as Q4_K_M."
        )
    return CheckpointError(f"{file} is cut off or damaged ({error!s:.200}). Download it again.")


class _BoundedReader(gguf.GGUFReader):
    """A GGUF reader that checks every count, and reads each list in one pass.

    The gguf package's reader trusts the counts, and takes seconds over a vocabulary because it
    makes an array of each item.
    """

    def __init__(self, file: Path) -> None:
        self._lists: dict[int, list[Json]] = {}
        self._items_left = limits.GGUF_ITEMS
        with np.errstate(over="ignore"):
            super().__init__(file)

    def value_of(self, field: gguf.ReaderField) -> Json:
        if field.types[0] == _Kind.ARRAY:
            return self._lists[id(field.parts[-1])]
        if field.types[0] == _Kind.FLOAT32:  # 1e-5, and not 9.99999974e-06.
            return float(str(field.parts[-1][0]))
        return field.contents()

    def _get(
        self,
        offset: int,
        dtype: DTypeLike,
        count: int = 1,
        override_order: Literal["I", "S", "<"] | None = None,
    ) -> np.ndarray:
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, but lists data up to {end:,}")
        return super()._get(offset, dtype, count, override_order)

    def _get_str(self, offset: int) -> tuple[np.ndarray, np.ndarray]:
        parts = super()._get_str(offset)
        self._check_end(offset + parts[1].size)
        return parts

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(count, limits.GGUF_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _check_count(count, limits.GGUF_TENSORS, "tensors")
        end, fields = super()._build_tensor_info(offs, count)
        for field in fields:
            _check_count(field.parts[2][0], limits.AXES, "axes for a tensor")
        return end, fields

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[gguf.GGUFValueType]]:
        if raw_type != _Kind.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, length = self._get(orig_offs, np.uint32), self._get(orig_offs + 4, np.uint64)
        count, at = int(length[0]), orig_offs + 12
        _check_count(count, self._items_left, "items in a list")
        self._items_left -= count
        if kind[0] == _Kind.STRING:
            items, end = self._strings(at, count)
        else:
            numbers = self._get(at, self.gguf_scalar_to_np[_Kind(kind[0])], count)
            items, end = numbers.tolist(), at + numbers.nbytes
        self._lists[id(length)] = items
        return end - orig_offs, [kind, length], [1], [_Kind.ARRAY]

    def _strings(self, at: int, count: int) -> tuple[list[str], int]:
        data, items = memoryview(self.data), []  # type: ignore[arg-type]
        for _ in range(count):
            start = at + 8
            self._check_end(at := start + _LENGTH.unpack_from(data, at)[0])
            items.append(str(data[start:at], "utf-8", "replace"))
        return items, at

    @staticmethod
    def _check_end(end: int) -> None:
        if end > limits.GGUF_HEADER_BYTES:
            raise ValueError(f"its keys would take over {limits.GGUF_HEADER_BYTES:,} bytes")


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it lists {count:,} {what}, which no real model has")
