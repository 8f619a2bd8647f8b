"""Loads a compiled model into TVM's virtual machine."""

import contextlib
import ctypes
import math
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelbay.runtime import ffi
from modelbay.runtime.ffi import tvm_ffi

_SHARED = "model.so"
_loading = threading.RLock()  # A library takes its allocators from tables of the whole process.
_TAKE = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_int] * 2, ctypes.c_uint64, *[ctypes.c_int] * 2)
_GIVE_BACK = ctypes.CFUNCTYPE(*[ctypes.c_int] * 3, ctypes.c_void_p)
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load_library(folder: Path) -> Any:
    """The shared library that `compile` linked, or else the object files."""
    with _loading:
        if (shared := folder / _SHARED).exists():
            return tvm_ffi.load_module(str(shared))
        return ffi.load_objects(sorted(folder.glob("model-*.o")))


def start_machine(library: Any, settings: Sequence[int]) -> Any:
    """One thread at a time may call it."""
    with _loading:
        machine = library["vm_load_executable"]()
        machine["vm_initialization"](*settings)
    return machine


class Loan:
    """Some of a device's memory. It lasts as long as this object, or any tensor made from it."""

    def __init__(self, address: int) -> None:
        self.address = address

    def tensor(self, shape: Sequence[int], dtype: Any, device: Any, offset: int = 0) -> Any:
        """TVM's own views have an offset, which kernels refuse. NumPy writes the description."""
        memory = _Described(self, self.address + offset, tuple(shape), np.dtype(dtype))
        capsule = np.asarray(memory).__dlpack__()
        after_data = _capsule_address(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        place = (ctypes.c_int32 * 2).from_address(after_data)
        place[:] = [device.dlpack_device_type(), device.index]
        return tvm_ffi.from_dlpack(capsule)


class _Described:
    def __init__(self, owner: Loan, address: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": dtype.str}


def borrowing_machine(
    folder: Path, settings: Sequence[int], device: Any, take: Callable[[int], Loan]
) -> Any:
    """One that asks `take` for the bytes of each tensor, and of each kernel's scratch."""
    loans: dict[int, Loan] = {}

    def take_scratch(kind: int, number: int, size: int, code: int, bits: int) -> int:
        loan = take(size)
        loans[loan.address] = loan
        return loan.address

    def give_back(kind: int, number: int, address: int) -> int:
        loans.pop(address, None)
        return 0

    hooks = {"Alloc": _TAKE(take_scratch), "Free": _GIVE_BACK(give_back)}

    def storage(machine: Any, shape: Sequence[int], index: int, dtype: Any, scope: str) -> Any:
        assert hooks  # The machine keeps this function, and with it what the library calls.
        size = math.prod(shape) * dtype.itemsize
        return take(size).tensor([size], np.uint8, device)

    def tensor(storage: Any, offset: int, shape: Any, dtype: Any, *scope: str) -> Any:
        return ffi.function("runtime.TVMTensorCreateView")(storage, shape, dtype, offset)

    with _loading, contextlib.ExitStack() as stack:
        for name, hook in hooks.items():
            stack.enter_context(_other_symbol(f"TVMBackend{name}Workspace", hook))
        stack.enter_context(_other_function("vm.builtin.alloc_storage", storage))
        stack.enter_context(_other_function("vm.builtin.alloc_tensor", tensor))
        if (folder / _SHARED).exists():  # The system would give the same copy again.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent))
            folder = Path(shutil.copy(folder / _SHARED, scratch)).parent
        return start_machine(load_library(folder), settings)


@contextlib.contextmanager
def _other_symbol(name: str, function: Any) -> Iterator[None]:
    register, key = ffi.FFI.TVMFFIEnvModRegisterContextSymbol, f"__{name}".encode()
    register(key, function)
    try:
        yield
    finally:
        register(key, getattr(ffi.RUNTIME, name))


@contextlib.contextmanager
def _other_function(name: str, function: Callable[..., Any]) -> Iterator[None]:
    usual = ffi.function(name)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        tvm_ffi.register_global_func(name, usual, override=True)
