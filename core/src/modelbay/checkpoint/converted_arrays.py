"""The arrays that hold one parameter in a converted folder's safetensors."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.errors import CheckpointError
from modelbay.quantization.formats import Format, Quantized, whole_groups

_SPELLINGS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8"}
_SPELLINGS |= {"int8": "I8", "int32": "I32"}


@attrs.frozen
class Entry:
    name: str
    file: str
    shape: tuple[int, ...]
    format: Format
    group: int
    reordered: bool
    wide_scales: bool = False
    """For writing: float32 scales. A reader takes either kind."""

    def arrays(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and the shape of each, by its name in the file."""
        if not self.format.has_codes:
            return {self.name: (self.format.dtype, self.shape)}
        rows, columns = self.shape
        groups = rows, whole_groups(columns, self.group)
        parts: dict[str, tuple[str, tuple[int, ...]]] = {
            "codes": ("uint8", (rows, whole_groups(columns * self.format.bits, 8))),
            "scales": ("float32" if self.wide_scales else "float16", groups),
        }
        parts |= {"zeros": ("int8", groups)} if self.format is Format.INT4_ZEROS else {}
        parts |= {"order": ("int32", (columns,))} if self.reordered else {}
        return {f"{self.name}.{n}": (np.dtype(dtype), shape) for n, (dtype, shape) in parts.items()}

    def rows_of(self, tensor: StoredTensor, start: int, stop: int) -> dict[str, np.ndarray]:
        """A range of rows of each array. `order` comes whole with the first range."""
        if tensor.coding is None:
            return {self.name: tensor.read(start, stop).astype(self.format.dtype)}
        rows = tensor.coding.read(start, stop)
        parts = {"codes": self._packed(rows.codes), "scales": rows.scales, "zeros": rows.zeros}
        parts["order"] = tensor.coding.order if start == 0 else None
        arrays = self.arrays()
        named = ((f"{self.name}.{part}", values) for part, values in parts.items())
        return {n: values.astype(arrays[n][0]) for n, values in named if values is not None}

    def open(self, folder: Path) -> StoredTensor:
        path = folder / self.file
        with _opened(path) as file:
            self._check(file, path)
            order = file.get_tensor(f"{self.name}.order") if self.reordered else None
        if order is not None and not np.array_equal(np.sort(order), np.arange(len(order))):
            raise _damaged(path, f"{self.name}.order is no order of its columns")

        def codes(start: int, stop: int) -> Quantized:
            with _opened(path) as file:
                names = (name for name in self.arrays() if not name.endswith(".order"))
                packed, scales, *zeros = (file.get_slice(name)[start:stop] for name in names)
            return Quantized(self._unpacked(packed), scales, self.group, *zeros)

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
        dtype = "F32" if coding else _SPELLINGS[self.format]
        return StoredTensor(self.name, self.shape, dtype, read, coding)

    def _check(self, file: Any, path: Path) -> None:
        for name, (dtype, shape) in self.arrays().items():
            stored = file.get_slice(name)
            dtypes = ("F16", "F32") if name == f"{self.name}.scales" else (spelling(dtype),)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in dtypes:
                raise _damaged(path, f"{name} is not what the manifest lists")

    def _packed(self, codes: np.ndarray) -> np.ndarray:
        bits = self.format.bits
        unsigned = np.ascontiguousarray(codes).view(np.uint8) + self._offset
        if bits == 8:
            return unsigned
        if bits == 4:
            even = np.pad(unsigned, ((0, 0), (0, unsigned.shape[1] % 2)))
            return even[:, ::2] | even[:, 1::2] << 4
        each = np.unpackbits(unsigned[..., None], axis=2, count=bits, bitorder="little")
        return np.packbits(each.reshape(len(codes), -1), axis=1, bitorder="little")

    def _unpacked(self, packed: np.ndarray) -> np.ndarray:
        bits, columns = self.format.bits, self.shape[1]
        if bits == 4:
            packed = np.stack([packed & 15, packed >> 4], axis=2).reshape(len(packed), -1)
        elif bits == 3:
            each = np.unpackbits(packed, axis=1, count=columns * bits, bitorder="little")
            packed = each[:, ::3] | each[:, 1::3] << 1 | each[:, 2::3] << 2
        return (packed[:, :columns] - self._offset).view(self.format.dtype)

    @property
    def _offset(self) -> np.uint8:
        return np.uint8(0 if self.format.is_float8 else 2 ** (self.format.bits - 1))


def spelling(dtype: np.dtype) -> str:
    return _SPELLINGS[dtype.name]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Anew each time: a lasting map would keep the whole file resident."""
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
