"""Checks TVM's version, and imports slow packages only when they are needed."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from modelbay.errors import ModelbayError

TVM = {
    "apache-tvm": "0.27.0.post1",
    "apache-tvm-ffi": "0.1.14.post1",
    "apache-tvm-ffi-orcjit": "0.1.3",
}
"""The versions that pyproject.toml pins."""
RUNTIME_ONLY = "tvm_runtime"
"""The package that replaces apache-tvm in a runtime-only kit. It has no compiler."""


def unusable_tvm(cause: object) -> ModelbayError:
    pins = " ".join(f"{name}=={version}" for name, version in TVM.items())
    return ModelbayError(f"TVM cannot be used ({cause}). Run: pip install {pins}")


def tvm_versions() -> dict[str, str]:
    """The installed versions of TVM's packages, which must be the pinned releases.

    Any build of a release is accepted, since ROCm and Vulkan need a custom build.
    """
    found = {}
    for name, pinned in TVM.items():
        with contextlib.suppress(metadata.PackageNotFoundError):  # The import reports it.
            found[name] = version = _version(name)
            if re.findall(r"\d+", version)[:3] != pinned.split(".")[:3]:
                raise unusable_tvm(f"{name} is at {version}, which modelbay was not tested with")
    return found


def has_compiler() -> bool:
    return not any(metadata.distributions(name=RUNTIME_ONLY))


def _version(name: str) -> str:
    return metadata.version(RUNTIME_ONLY if name == "apache-tvm" and not has_compiler() else name)


def register_dtypes() -> None:
    """Teach NumPy bfloat16 and the FP8 types. It takes up to a second the first time."""
    # NumPy imports numpy.ma on first use, as in np.unique. That import iterates over the table of
    # dtypes, and fails if another thread adds to it meanwhile. So it has to come first.
    importlib.import_module("numpy.ma")
    importlib.import_module("ml_dtypes")


@contextlib.contextmanager
def without_tvm_extras(names: Sequence[str] = ("torch", "ml_dtypes")) -> Iterator[None]:
    """Hide torch and ml_dtypes, which TVM would otherwise spend seconds importing."""
    hidden = [name for name in names if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)
