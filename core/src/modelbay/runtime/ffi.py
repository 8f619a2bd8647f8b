"""TVM's runtime, loaded without its compiler and without torch."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from modelbay.errors import ModelbayError
from modelbay.imports import RUNTIME_ONLY, has_compiler, unusable_tvm, without_tvm_extras
from modelbay.system import native

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# TVM has no type annotations. These name its values.
Tensor: TypeAlias = Any
Array: TypeAlias = Any
Function: TypeAlias = Any
Module: TypeAlias = Any
"""A loaded library, or the virtual machine that runs one. `module[name]` is a `Function`."""
DLDevice: TypeAlias = Any

CPU = 1
"""DLPack's device type for the CPU."""
ALIGNMENT = 64
"""Kernels assume that every tensor is aligned to this many bytes, and crash otherwise."""

try:
    with without_tvm_extras():
        import tvm_ffi as tvm_ffi
        import tvm_ffi_orcjit

    _tvm = importlib.util.find_spec("tvm" if has_compiler() else RUNTIME_ONLY)
    _folder = Path(next(iter((_tvm and _tvm.submodule_search_locations) or ["apache-tvm"])))
    FFI = native.load_library(Path(tvm_ffi.libinfo.find_libtvm_ffi()))
    RUNTIME = native.load_library(_folder / "lib" / native.library_file("tvm_runtime"))
except (ImportError, OSError) as error:
    raise unusable_tvm(error) from error


def load_backend(kind: str) -> None:
    """Load TVM's runtime for a kind of GPU, if that is a separate shared library."""
    if (file := _folder / "lib" / native.library_file(f"tvm_runtime_{kind}")).exists():
        try:
            native.load_library(file)
        except OSError as error:
            raise ModelbayError(
                f"TVM's support for {kind} cannot be loaded ({error}). Use --device cpu."
            ) from error


def function(name: str) -> Function:
    """A global function of TVM's runtime."""
    return tvm_ffi.get_global_func(name)


def has_function(name: str) -> bool:
    return tvm_ffi.get_global_func(name, allow_missing=True) is not None


def cause_of(error: Exception) -> str:
    """The driver's own message, which is the end of TVM's."""
    return (str(error).strip().splitlines() or [""])[-1].rpartition(": ")[2][:200]


def load_objects(files: Iterable[Path]) -> Module:
    """Link object files in memory. They stay loaded, since tensors may outlive their library."""
    objects = [file.read_bytes() for file in files]
    # The objects need no C++ runtime. `cxx="false"` stops the JIT from asking a compiler for one.
    session = tvm_ffi_orcjit.default_session()
    return session.load_module(objects, keep_module_alive=True, cxx="false")


def array(items: Sequence[object]) -> Array:
    """Convert a list for compiled code once, so that each call need not."""
    return tvm_ffi.Array(items)


def on_stream(
    device: DLDevice, stream: ctypes.c_void_p
) -> contextlib.AbstractContextManager[object]:
    """A context in which this thread's kernels go to that stream."""
    return tvm_ffi.use_raw_stream(device, stream.value)


def view(array: np.ndarray) -> Tensor:
    """A tensor over the memory of an aligned array, which may be read-only."""
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)), require_alignment=ALIGNMENT)


def read(source: Tensor) -> np.ndarray:
    """The values of a tensor on any device. On the CPU they are not copied."""
    if source.device.dlpack_device_type() == CPU:
        return np.from_dlpack(source)
    array = np.empty(tuple(source.shape), str(source.dtype))
    function("runtime.TVMTensorCopyToBytes")(source, _address(array), array.nbytes)
    return array


def write(target: Tensor, values: np.ndarray, first: int = 0) -> None:
    """Copy rows into a tensor on any device, from its row `first` on."""
    array = np.ascontiguousarray(values, str(target.dtype))
    if array.size:
        part = part_of(target, array.shape, first * array.nbytes // len(array))
        function("runtime.TVMTensorCopyFromBytes")(part, _address(array), array.nbytes)


@contextlib.contextmanager
def writing(target: Tensor) -> Iterator[np.ndarray]:
    """An array to fill with all of a tensor's values. On the CPU it is the tensor's own memory."""
    if target.device.dlpack_device_type() == CPU:
        yield np.from_dlpack(target)
    else:
        yield (array := np.empty(tuple(target.shape), str(target.dtype)))
        write(target, array)


def part_of(whole: Tensor, shape: Sequence[int], offset: int = 0) -> Tensor:
    """A view of another tensor's memory, starting `offset` bytes in."""
    create = function("runtime.TVMTensorCreateView")
    return create(whole, tvm_ffi.Shape(tuple(shape)), whole.dtype, offset)


def allocate(shape: Sequence[int], dtype: str, device: DLDevice) -> Tensor:
    """An uninitialized tensor."""
    create = function("runtime.TVMTensorAllocWithScope")
    return create(tvm_ffi.Shape(tuple(shape)), tvm_ffi.dtype(dtype), device, None)


def handle(kind: str, number: int) -> DLDevice:
    """TVM's object for a device."""
    return tvm_ffi.device(kind, number)


def _address(array: np.ndarray) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def tensor(values: "ArrayLike", dtype: str) -> Tensor:
    """An aligned CPU tensor with a copy of `values`."""
    array = np.asarray(values, dtype)
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    aligned = memory[start : start + array.nbytes].view(dtype).reshape(array.shape)
    aligned[...] = array
    return view(aligned)
