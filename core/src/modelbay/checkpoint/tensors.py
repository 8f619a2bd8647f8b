"""Tensors that are read a few rows at a time, so that none has to fit in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.errors import CheckpointError
from modelbay.quantization.formats import Format, Quantized

FLOAT_DTYPES = {"F64", "F32", "F16", "BF16"}


@attrs.frozen(eq=False)
class Coding:
    """A matrix as codes and scales, so that it reaches the kernels without a second rounding."""

    format: Format
    group: int
    read: Callable[[int, int], Quantized]
    """A range of rows."""
    order: np.ndarray | None = None
    """If the columns are not in the inputs' order: the input that each one belongs to."""


@attrs.frozen
class StoredTensor:
    name: str
    """Its name in the checkpoint, for messages."""
    shape: tuple[int, ...]
    dtype: str
    """As safetensors spells it."""
    read: Callable[[int, int], np.ndarray]
    """A range of the first axis, as float32."""
    coding: Coding | None = None
    """If it is quantized. `dtype` is then the float type to fall back on."""

    def whole(self) -> np.ndarray:
        return self.read(0, self.shape[0] if self.shape else 1).reshape(self.shape)


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors

    def opened() -> Any:
        try:
            return safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is cut off or damaged ({error}). Download it again."
            ) from error

    def stored(name: str, shape: tuple[int, ...], dtype: str) -> StoredTensor:
        def read(start: int, stop: int) -> np.ndarray:
            # Opened anew each time: a lasting map would keep the whole file resident.
            with opened() as file:
                rows = file.get_slice(name)[start:stop] if shape else file.get_tensor(name)
            return rows.astype(np.float32, copy=False)

        return StoredTensor(name, shape, dtype, read)

    with opened() as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {n: stored(n, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()}
