"""Loads a compiled model into TVM's virtual machine."""

import contextlib
import ctypes
import math
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelbay.runtime import ffi
from modelbay.runtime.ffi import tvm_ffi

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_SHARED = "model.so"
_loading = threading.RLock()  # A library takes its allocators from process-wide tables.
_ALLOCATE = ctypes.CFUNCTYPE(
    ctypes.c_void_p, *[ctypes.c_int] * 2, ctypes.c_uint64, *[ctypes.c_int] * 2
)
_FREE = ctypes.CFUNCTYPE(*[ctypes.c_int] * 3, ctypes.c_void_p)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load_library(folder: Path) -> ffi.Module:
    """Load the shared library that `compile` linked, or else the object files."""
    with _loading:
        if (shared := folder / _SHARED).exists():
            return tvm_ffi.load_module(str(shared))
        return ffi.load_objects(sorted(folder.glob("model-*.o")))


def start_machine(library: ffi.Module, settings: Sequence[int]) -> ffi.Module:
    """Start a virtual machine for a library. Only one thread at a time may use that machine."""
    with _loading:
        machine = library["vm_load_executable"]()
        machine["vm_initialization"](*settings)
    return machine


class DeviceBuffer:
    """Device memory that stays reserved while this object, or any tensor made from it, lives."""

    def __init__(self, address: int) -> None:
        self.address = address

    def tensor(
        self, shape: Sequence[int], dtype: "DTypeLike", device: ffi.DLDevice, offset: int = 0
    ) -> ffi.Tensor:
        """A tensor at `offset` bytes into the buffer.

        TVM's own views carry a byte offset, which kernels refuse. So NumPy builds a DLPack tensor
        for the address, and its device is then overwritten.
        """
        memory = _ArrayInterface(self, self.address + offset, tuple(shape), np.dtype(dtype))
        capsule = np.asarray(memory).__dlpack__()
        after_data = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        place = (ctypes.c_int32 * 2).from_address(after_data)
        place[:] = [device.dlpack_device_type(), device.index]
        return tvm_ffi.from_dlpack(capsule)


class _ArrayInterface:
    """Presents an address to NumPy as an array, and keeps its owner alive."""

    def __init__(
        self, owner: DeviceBuffer, address: int, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str}


def start_with_allocator(
    folder: Path,
    settings: Sequence[int],
    device: ffi.DLDevice,
    allocate: Callable[[int], DeviceBuffer],
) -> ffi.Module:
    """A virtual machine that allocates every tensor and kernel workspace through `allocate`."""
    workspaces: dict[int, DeviceBuffer] = {}

    def allocate_workspace(kind: int, number: int, size: int, code: int, bits: int) -> int:
        buffer = allocate(size)
        workspaces[buffer.address] = buffer
        return buffer.address

    def free_workspace(kind: int, number: int, address: int) -> int:
        workspaces.pop(address, None)
        return 0

    hooks = {"Alloc": _ALLOCATE(allocate_workspace), "Free": _FREE(free_workspace)}

    def storage(
        machine: object, shape: Sequence[int], index: int, dtype: tvm_ffi.dtype, scope: str
    ) -> ffi.Tensor:
        assert hooks  # The machine holds this closure, and through it the C callbacks.
        size = math.prod(shape) * dtype.itemsize
        return allocate(size).tensor([size], np.uint8, device)

    def tensor(
        storage: ffi.Tensor, offset: int, shape: Sequence[int], dtype: tvm_ffi.dtype, *scope: str
    ) -> ffi.Tensor:
        return ffi.function("runtime.TVMTensorCreateView")(storage, shape, dtype, offset)

    with _loading, contextlib.ExitStack() as stack:
        for name, hook in hooks.items():
            stack.enter_context(_override_symbol(f"TVMBackend{name}Workspace", hook))
        stack.enter_context(_override_function("vm.builtin.alloc_storage", storage))
        stack.enter_context(_override_function("vm.builtin.alloc_tensor", tensor))
        if (folder / _SHARED).exists():  # Loading the same path again would return the loaded copy.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent))
            folder = Path(shutil.copy(folder / _SHARED, scratch)).parent
        return start_machine(load_library(folder), settings)


@contextlib.contextmanager
def _override_symbol(name: str, function: Callable[..., object]) -> Iterator[None]:
    register, key = ffi.FFI.TVMFFIEnvModRegisterContextSymbol, f"__{name}".encode()
    register(key, function)
    try:
        yield
    finally:
        register(key, getattr(ffi.RUNTIME, name))


@contextlib.contextmanager
def _override_function(name: str, function: Callable[..., object]) -> Iterator[None]:
    usual = ffi.function(name)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(name, usual, override=True)
