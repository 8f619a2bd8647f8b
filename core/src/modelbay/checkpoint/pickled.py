"""Reads `pytorch_model.bin` files with torch's `weights_only` loader, which runs no code."""

import functools
import pickle
import threading
import warnings
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelbay.checkpoint.tensors import DTYPES, StoredTensor, numpy_dtype
from modelbay.errors import CheckpointError, describe

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {name: spelling for spelling, name in DTYPES.items()}
_lock = threading.Lock()


def open_pickled(path: Path) -> dict[str, StoredTensor]:
    stamp = path.stat().st_mtime_ns

    def stored(name: str, tensor: "Tensor") -> StoredTensor:
        def read(start: int, stop: int) -> np.ndarray:
            with _lock:
                whole = _load(path, stamp)[name].detach()
            return (whole[start:stop] if whole.ndim else whole).float().numpy().copy()

        def raw() -> np.ndarray:
            import torch

            with _lock:
                whole = _load(path, stamp)[name].detach().contiguous()
            data = whole.reshape(-1).view(torch.uint8).numpy()
            return data.view(numpy_dtype(dtype)).reshape(whole.shape)

        dtype = _DTYPES.get(own := str(tensor.dtype).removeprefix("torch."), own)
        return StoredTensor(name, tuple(tensor.shape), dtype, read, raw=raw)

    return {name: stored(name, tensor) for name, tensor in _load(path, stamp).items()}


def close_pickled() -> None:
    """Release the loaded files. A later read loads them again."""
    _load.cache_clear()


@functools.lru_cache(2)  # The format before torch 1.6 cannot be mapped, so few stay in memory.
def _load(path: Path, stamp: int) -> dict[str, "Tensor"]:
    """Load a state dict. `stamp`, the file's mtime, only serves as part of the cache key."""
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(
            f"{path.name} is in PyTorch's format, and reading it needs the extra modelbay[torch]. "
            'In a clone of the repository, run: pip install "./core[torch]"'
        ) from error
    if torch.__version__ < "2.6":  # Before that, a file could make even this reader run code.
        raise CheckpointError(
            f"Reading {path.name} safely needs torch 2.6 or later, but {torch.__version__} is "
            "installed. Upgrade it, or get the checkpoint as safetensors."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise CheckpointError(
                f"{path} holds more than tensors: loading it would run code, so it is refused. "
                "Get the checkpoint as safetensors."
            ) from error
        raise CheckpointError(
            f"{path} is cut off or damaged ({describe(error):.120}). Download it again."
        ) from error

    def is_dense(value: "Tensor") -> bool:
        plain = torch.is_tensor(value) and value.layout == torch.strided
        return plain and not (value.is_meta or value.is_nested)

    if not isinstance(tensors, dict) or not all(map(is_dense, tensors.values())):
        raise CheckpointError(f"{path} is not a model's tensors by name. Save its state_dict().")
    return tensors
