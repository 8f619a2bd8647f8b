"""Finds CUDA's compiler and runtime: those of the `cuda` extra first, then the system's."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

INSTALL = "pip install 'modelbay[cuda]'"
_RUNTIME = "libcudart.so.13"


def _roots() -> Iterator[Path]:
    yield from (Path(folder, "nvidia", "cu13") for folder in sys.path if folder)
    yield from (Path(os.environ[n]) for n in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(n))
    if program := shutil.which("nvcc"):
        yield Path(program).resolve().parent.parent
    yield Path("/usr/local/cuda")


def find_nvcc() -> Path | None:
    return next((path for root in _roots() if (path := root / "bin" / "nvcc").is_file()), None)


def missing_compiler() -> str | None:
    if find_nvcc() is None:
        return f"CUDA's compiler is not installed. Run: {INSTALL}"
    if not (os.environ.get("NVCC_CCBIN") or (shutil.which("gcc") and shutil.which("g++"))):
        return "CUDA's compiler needs g++ as its preprocessor. Install it, as with: apt install g++"
    return None


def missing_runtime() -> str | None:
    """Loads the runtime if there is one, so that TVM's library finds it by name."""
    files = (root / folder / _RUNTIME for root in _roots() for folder in ("lib", "lib64"))
    try:
        ctypes.CDLL(str(next(filter(Path.is_file, files), _RUNTIME)))
    except OSError:
        return f"CUDA's runtime ({_RUNTIME}) is not installed. Run: {INSTALL}"
    return None
