"""Allocates a runner's weights, state and step inputs, on the CPU or on a GPU."""

import collections
import math
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelbay.errors import ModelbayError
from modelbay.manifest import Manifest
from modelbay.progress import in_bytes
from modelbay.runtime import ffi
from modelbay.runtime.device import Device
from modelbay.system import native
from modelbay.target import LARGEST_TENSOR

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_PLAIN, _POOLED = 1, 2
"""TVM's allocators. The pooled one keeps a buffer for every size that it has seen."""
_POOLED_ROWS = 256
"""For each kind of call, the pool may hold buffers for this many rows in all, or for twice the rows
of its largest call."""


class HostMemory:
    """A runner's memory on the CPU, and the interface that `GpuMemory` overrides."""

    machine_settings: Sequence[int] = (ffi.CPU, 0, _PLAIN)
    """For TVM's virtual machine: the kind, number and allocator of each device."""

    def __init__(self) -> None:
        self._staged: dict[Hashable, tuple[ffi.Tensor, np.ndarray]] = {}

    def weights(
        self, manifest: Manifest, file: Path, numbers: Sequence[int] = ()
    ) -> list[ffi.Tensor]:
        """Load the weights with the given numbers; by default, all."""
        arrays = _mapped(manifest, file)
        return [self._load(arrays[number]) for number in numbers or range(len(arrays))]

    def _load(self, weight: np.ndarray) -> ffi.Tensor:
        return ffi.view(weight)

    def state(self, shape: Sequence[int], dtype: str) -> ffi.Tensor:
        """Allocate pages or slots. They take memory only where they are written."""
        memory = native.untouched_memory(math.prod(shape) * np.dtype(dtype).itemsize)
        return ffi.view(np.ndarray(shape, dtype, memory))

    def copy(self, values: "ArrayLike", dtype: str) -> ffi.Tensor:
        return ffi.tensor(values, dtype)

    def stage(self, purpose: Hashable, values: np.ndarray) -> ffi.Tensor:
        """Copy a step's input into a reused tensor, valid until the next call for `purpose`."""
        tensor, memory = self._staged.get(purpose, (None, None))
        if memory is None or memory.shape != values.shape:
            tensor = self.copy(values, str(values.dtype))
            self._staged[purpose] = tensor, np.from_dlpack(tensor)
        else:
            memory[...] = values
        return tensor

    def copy_page(self, state: ffi.Tensor, source: int, target: int) -> None:
        pages = np.from_dlpack(state)
        pages[target] = pages[source]

    def expect(self, call: str, rows: int) -> None:
        """Note the size of the next call, so that a pool can be emptied before it grows large."""

    def release_pool(self) -> None:
        """Free the pooled buffers of earlier calls."""

    def wait(self) -> None:
        """Wait until all kernels have finished."""


class GpuMemory(HostMemory):
    """A runner's memory on a GPU. Allocating stalls it, so steps reuse earlier steps' buffers."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._name, self._handle = device.name, device.handle
        kind = self._handle.dlpack_device_type()
        self.machine_settings = (kind, device.number, _POOLED, ffi.CPU, 0, _PLAIN)
        self._buffers: dict[Hashable, ffi.Tensor] = {}
        self._pooled: dict[str, set[int]] = collections.defaultdict(set)
        """For each kind of call, the row counts for which TVM's pool holds buffers."""

    def _load(self, weight: np.ndarray) -> ffi.Tensor:
        return self.copy(weight, str(weight.dtype))

    def state(self, shape: Sequence[int], dtype: str) -> ffi.Tensor:
        """Allocate pages or slots, uncleared: no kernel uses what has not been written."""
        if math.prod(shape) > LARGEST_TENSOR:
            raise ModelbayError(
                f"A layer's cache is more than one tensor on {self._name} may hold. Choose a "
                "smaller max_total_seq_length or max_num_sequence."
            )
        return self._allocate(shape, dtype)

    def copy(self, values: "ArrayLike", dtype: str) -> ffi.Tensor:
        array = np.asarray(values, dtype)
        tensor = self._allocate(array.shape, dtype)
        ffi.write(tensor, array)
        return tensor

    def stage(self, purpose: Hashable, values: np.ndarray) -> ffi.Tensor:
        if purpose not in self._buffers or self._buffers[purpose].shape[0] < values.size:
            self._buffers[purpose] = self._allocate([max(2 * values.size, 1024)], str(values.dtype))
        tensor = ffi.part_of(self._buffers[purpose], values.shape)
        ffi.write(tensor, values)
        return tensor

    def copy_page(self, state: ffi.Tensor, source: int, target: int) -> None:
        shape = list(state.shape)[1:]
        size = math.prod(shape) * state.dtype.itemsize
        ffi.function("runtime.TVMTensorCopyFromTo")(
            ffi.part_of(state, shape, source * size), ffi.part_of(state, shape, target * size)
        )

    def expect(self, call: str, rows: int) -> None:
        seen = self._pooled[call]
        if rows not in seen and sum(seen) + rows > max(_POOLED_ROWS, 2 * max(rows, *seen, 0)):
            self.release_pool()
        self._pooled[call].add(rows)

    def release_pool(self) -> None:
        ffi.function("vm.builtin.memory_manager.clear")()
        self._pooled.clear()

    def wait(self) -> None:
        ffi.function("runtime.Device_StreamSync")(self._handle, 0)

    def _allocate(self, shape: Sequence[int], dtype: str) -> ffi.Tensor:
        try:
            return ffi.allocate(shape, dtype, self._handle)
        except RuntimeError as error:
            size = in_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
            raise ModelbayError(
                f"{self._name} could not give another {size} ({ffi.cause_of(error)}). Close other "
                "programs that use it, or lower gpu_memory_utilization."
            ) from error


def memory_of(device: Device | None) -> HostMemory:
    return GpuMemory(device) if device is not None and device.is_gpu else HostMemory()


def _mapped(manifest: Manifest, file: Path) -> list[np.ndarray]:
    memory = np.memmap(file, np.uint8, "r")
    return [
        np.ndarray(weight.shape, weight.dtype, memory, offset)
        for weight, offset in zip(manifest.weights, manifest.weight_offsets, strict=True)
    ]
