"""Finds CUDA's compiler and runtime: those of the `cuda` extra first, then the system's."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from modelbay.system import native

INSTALL = "pip install 'modelbay[cuda]'"


def _roots() -> Iterator[Path]:
    yield from (Path(folder, "nvidia", "cu13") for folder in sys.path if folder)
    yield from (Path(os.environ[n]) for n in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(n))
    if program := shutil.which("nvcc"):
        yield Path(program).resolve().parent.parent
    yield Path("/usr/local/cuda")


def find_nvcc() -> Path | None:
    found = (shutil.which("nvcc", path=root / "bin") for root in _roots())
    return next(map(Path, filter(None, found)), None)


def missing_compiler() -> str | None:
    """Why CUDA source cannot be compiled here, and the remedy; `None` if it can."""
    if find_nvcc() is None:
        return f"CUDA's compiler is not installed. Run: {INSTALL}"
    if not (os.environ.get("NVCC_CCBIN") or all(map(shutil.which, native.C_COMPILERS))):
        needed = native.C_COMPILERS[-1]
        return f"CUDA's compiler needs {needed} as its preprocessor. {native.C_COMPILER_ADVICE}"
    return None


def missing_runtime() -> str | None:
    """Why CUDA's runtime cannot be loaded, or `None`. Loading it here lets TVM find it by name."""
    if (name := native.CUDA_RUNTIME) is None:
        return None
    files = (root / folder / name for root in _roots() for folder in ("lib", "lib64"))
    try:
        ctypes.CDLL(str(next(filter(Path.is_file, files), name)))
    except OSError:
        return f"CUDA's runtime ({name}) is not installed. Run: {INSTALL}"
    return None
