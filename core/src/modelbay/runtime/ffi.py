"""TVM's runtime, loaded without its compiler and without torch."""

import ctypes
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from modelbay.imports import unusable_tvm, without_tvm_extras

ALIGNMENT = 64
"""Kernels assume it of every tensor, and crash without it."""

try:
    with without_tvm_extras():
        import tvm_ffi
        import tvm_ffi_orcjit

    _tvm = importlib.util.find_spec("tvm")
    _folder = Path(_tvm.origin).parent if _tvm and _tvm.origin else Path("apache-tvm")
    _suffix = "dylib" if sys.platform == "darwin" else "so"
    ctypes.CDLL(str(_folder / "lib" / f"libtvm_runtime.{_suffix}"), ctypes.RTLD_GLOBAL)
except (ImportError, OSError) as error:
    raise unusable_tvm(error) from error


def load_objects(files: Iterable[Path]) -> Any:
    """Link object files in memory. They stay loaded, since tensors may outlive their library."""
    objects = [file.read_bytes() for file in files]
    # The objects need no C++ runtime, so no real compiler is asked where its own is.
    session = tvm_ffi_orcjit.default_session()
    return session.load_module(objects, keep_module_alive=True, cxx="false")


def load_library(folder: Path) -> Any:
    """A compiled model: the shared library that `compile` linked, or else its object files."""
    if (shared := folder / "model.so").exists():
        return tvm_ffi.load_module(str(shared))
    return load_objects(sorted(folder.glob("model-*.o")))


def view(array: np.ndarray) -> Any:
    """A tensor over the memory of an aligned array, which may be read-only."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)), require_alignment=ALIGNMENT)


def tensor(values: Any, dtype: str) -> Any:
    """A tensor with a copy of `values`."""
    array = np.asarray(values, dtype)
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    aligned = memory[start : start + array.nbytes].view(dtype).reshape(array.shape)
    aligned[...] = array
    return view(aligned)
