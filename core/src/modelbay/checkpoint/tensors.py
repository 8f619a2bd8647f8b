"""Tensors that are read a few rows at a time, so that none has to fit in memory."""

from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from modelbay.checkpoint import limits
from modelbay.checkpoint.files import decode_text, parse_object
from modelbay.errors import CheckpointError
from modelbay.imports import register_dtypes
from modelbay.quantization.exponents import as_floats
from modelbay.quantization.formats import Format, Quantized

FLOAT_DTYPES = {"F64", "F32", "F16", "BF16"}
DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "BOOL": "bool",
}
"""The NumPy and torch name of each safetensors dtype."""


@attrs.frozen(eq=False)
class Coding:
    """Access to a quantized matrix's codes and scales, so that it need not be quantized again."""

    format: Format
    group: int
    """How many columns share a scale."""
    read: Callable[[int, int], Quantized]
    """Reads the rows from `start` to `stop`."""
    order: np.ndarray | None = None
    """If the columns are permuted (activation order): the input that each one belongs to."""


@attrs.frozen(eq=False)
class MixedCoding:
    """A matrix whose ranges of rows are stored in different ways."""

    sizes: tuple[int, ...]
    """The number of rows in each range. The ranges repeat, as in a stack of experts."""
    parts: tuple["StoredTensor", ...]
    """For each range, its rows from every repeat."""
    order: None = None
    """Always `None`, so that callers can ask either kind of coding."""


@attrs.frozen
class StoredTensor:
    """A tensor's shape and dtype, with functions that read its values on demand."""

    name: str
    """Its name in the checkpoint, for messages."""
    shape: tuple[int, ...]
    dtype: str
    """The dtype in safetensors' spelling, such as `BF16`."""
    read: Callable[[int, int], np.ndarray]
    """Reads from `start` to `stop` along the first axis, as float32."""
    coding: Coding | MixedCoding | None = None
    """Set if the tensor is quantized. `dtype` is then the float type to fall back on."""
    raw: Callable[[], np.ndarray] | None = None
    """Maps the whole tensor in its file's dtype. It is stale once a rule has been applied."""
    outputs_first: bool = False
    """Whether it is known to be [outputs, inputs], even in a family that stores the transpose."""
    padding: int = 0
    """How many of its last columns may be padding that fills a quantization group."""
    spare: bool = False
    """Whether it has no effect, like a bias of zeros, so that a model may ignore it."""

    def array(self) -> np.ndarray:
        """The whole tensor in its file's dtype if that is available, or else as float32."""
        return self.whole() if self.raw is None else self.raw()

    def read_in(self, format: Format, start: int, stop: int) -> Quantized:
        """Read rows in `format`: a quantized tensor's own codes, or else floats cast to it."""
        if isinstance(self.coding, Coding):
            return self.coding.read(start, stop)
        assert not format.has_codes
        return as_floats(self.read(start, stop), format)

    def whole(self) -> np.ndarray:
        return self.read(0, self.shape[0] if self.shape else 1).reshape(self.shape)


def numpy_dtype(spelling: str) -> np.dtype:
    register_dtypes()
    if spelling not in DTYPES:
        raise CheckpointError(f"modelbay does not read {spelling} tensors. Use the original model.")
    return np.dtype(DTYPES[spelling])


def mapped_tensor(
    name: str, shape: tuple[int, ...], dtype: str, path: Path, offset: int
) -> StoredTensor:
    """A tensor that is read by memory-mapping `path` at `offset`."""

    def raw() -> np.ndarray:
        try:  # Mapped anew each time: a lasting map would keep the whole file resident.
            mapped = np.memmap(path, numpy_dtype(dtype), "r", offset, shape or (1,))
        except (OSError, ValueError) as error:
            raise _damaged(path, error) from error
        return np.asarray(mapped).reshape(shape)

    def read(start: int, stop: int) -> np.ndarray:
        return (raw()[start:stop] if shape else raw()).astype(np.float32)

    return StoredTensor(name, shape, dtype, read, raw=raw)


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    import safetensors

    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if limits.JSON_BYTES < size < path.stat().st_size:
                raise limits.exceeded(f"The header of {path}", limits.JSON_BYTES, "bytes")
            # The library checks the header against the file, but cannot give FP8 to NumPy.
            with safetensors.safe_open(path, "numpy") as checked:
                header = parse_object(decode_text(file.read(size), path), path)
                entries, start = {name: header[name] for name in checked.keys()}, file.tell()  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, error) from error
    return {
        name: mapped_tensor(name, tuple(e["shape"]), e["dtype"], path, start + e["data_offsets"][0])
        for name, e in entries.items()
    }


def _damaged(path: Path, error: Exception) -> CheckpointError:
    return CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.")
