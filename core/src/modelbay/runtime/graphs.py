"""Replays steps as CUDA graphs: one launch and one copy each way, in place of hundreds.

A graph holds raw addresses, but TVM's allocators free and move their buffers at will. So a step is
captured from a second copy of the library, whose buffers come from `_Buffers`.
"""

import collections
import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from modelbay.errors import ModelbayError
from modelbay.runtime import ffi
from modelbay.runtime.device import Device
from modelbay.runtime.inputs import power_of_two
from modelbay.runtime.machine import DeviceBuffer, start_with_allocator
from modelbay.target import cards

Work = Callable[[ffi.Module, Sequence[ffi.Tensor | None]], Mapping[str, ffi.Tensor]]
"""Runs a step: takes a virtual machine and the input tensors, and returns those to read back."""

_MOST_GRAPHS = 64
# A stream's flag, and the capture mode in which any thread may allocate.
_NON_BLOCKING, _RELAXED = 1, 2
_ALIGNMENT = 256


@attrs.frozen
class _Graph:
    handle: ctypes.c_void_p
    inputs: list[np.ndarray | None]
    outputs: dict[str, np.ndarray]
    """The inputs and outputs lie in pinned memory, which other graphs use too."""


class CudaGraphs:
    """An LRU cache of captured steps, by their kind and the shapes of their inputs."""

    def __init__(self, device: Device, library: Path, machine_settings: Sequence[int]) -> None:
        self._device, self._driver, self._buffers = device, _Driver(device), _Buffers(device)
        self._machine = start_with_allocator(
            library, machine_settings, device.handle, self._buffers.allocate
        )
        self._graphs: collections.OrderedDict[Hashable, _Graph | None] = collections.OrderedDict()
        self._seen: collections.deque[Hashable] = collections.deque(maxlen=_MOST_GRAPHS)
        weakref.finalize(self, self._driver.close).atexit = False

    def run(
        self, kind: Hashable, arrays: Sequence[np.ndarray | None], work: Work
    ) -> dict[str, np.ndarray] | None:
        """Run `work` as a graph, or return `None` if the caller must run it directly.

        `work` must be the same whenever `kind` and the shapes are. Capturing takes as long as
        several steps, so it happens only when a combination is seen for the second time.
        """
        key = kind, *(None if array is None else array.shape for array in arrays)
        if key not in self._graphs and key not in self._seen:
            self._seen.append(key)
            return None
        self._device.select()
        if key not in self._graphs:
            self._graphs[key] = self._capture(arrays, work)
            if len(self._graphs) > _MOST_GRAPHS and (oldest := self._graphs.popitem(False)[1]):
                self._driver.destroy(oldest.handle)
        self._graphs.move_to_end(key)
        if (graph := self._graphs[key]) is None:
            return None
        for place, array in zip(graph.inputs, arrays, strict=True):
            if place is not None:
                place[...] = array
        self._driver.launch(graph.handle)
        return {name: array.copy() for name, array in graph.outputs.items()}

    def _capture(self, arrays: Sequence[np.ndarray | None], work: Work) -> _Graph | None:
        """Capture `work`. Nothing executes, so a failure such as a lack of memory is harmless."""
        driver, buffers, device = self._driver, self._buffers, self._device.handle
        forms = [(each.shape, each.dtype) for each in arrays if each is not None]
        try:
            with driver.capturing() as (stream, graph), ffi.on_stream(device, stream):
                size, starts, given = self._exchange(forms)
                buffer, places = buffers.allocate(size), zip(starts, given, strict=True)
                driver.copy("HtoD", buffer.address, given[0].ctypes.data, size)
                pairs = [(0, None) if each is None else next(places) for each in arrays]
                tensors = [
                    None if x is None else buffer.tensor(x.shape, x.dtype, device, at)
                    for at, x in pairs
                ]
                results = work(self._machine, tensors)
                forms = [(tuple(x.shape), np.dtype(str(x.dtype))) for x in results.values()]
                size, starts, wanted = self._exchange(forms)
                gathered = buffers.allocate(size).address
                for result, start, array in zip(results.values(), starts, wanted, strict=True):
                    driver.copy("DtoD", gathered + start, result.data_ptr(), array.nbytes)
                driver.copy("DtoH", wanted[0].ctypes.data, gathered, size)
                buffers.check()
        except (ModelbayError, RuntimeError):
            return None
        return _Graph(graph, [x for _, x in pairs], dict(zip(results, wanted, strict=True)))

    def _exchange(
        self, forms: Sequence[tuple[tuple[int, ...], np.dtype]]
    ) -> tuple[int, list[int], list[np.ndarray]]:
        """Lay arrays out in one pinned buffer. Returns its size, their offsets, and the arrays."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        *starts, size = np.cumsum([0, *(n + -n % _ALIGNMENT for n in sizes)]).tolist()
        memory = self._driver.pinned(_size_class(size))
        arrays = [np.ndarray(*form, memory, at) for form, at in zip(forms, starts, strict=True)]
        return size, starts, arrays


def _size_class(size: int) -> int:
    return power_of_two(max(size, 4096))


class _Buffers:
    """A pool of device buffers that live as long as the graphs. Only one graph runs at a time, so
    all share them."""

    def __init__(self, device: Device) -> None:
        self._handle, self._failure = device.handle, ""
        self._free: dict[int, list[ffi.Tensor]] = collections.defaultdict(list)

    def allocate(self, size: int) -> DeviceBuffer:
        """A buffer, which returns to the pool once nothing refers to it. A failure cannot be raised
        through the library's code, so `check` raises it later."""
        free = self._free[size := _size_class(size)]
        try:
            tensor = free.pop() if free else ffi.allocate([size], "uint8", self._handle)
        except RuntimeError as error:
            self._failure = ffi.cause_of(error)
            return DeviceBuffer(_ALIGNMENT)
        weakref.finalize(
            buffer := DeviceBuffer(tensor.data_ptr()), free.append, tensor
        ).atexit = False
        return buffer

    def check(self) -> None:
        if failure := self._failure:
            self._failure = ""
            raise ModelbayError(failure)


class _Driver:
    """Calls NVIDIA's driver, and owns the graphs and pinned memory that it creates. Graphs are
    launched on the default stream, like all other work."""

    def __init__(self, device: Device) -> None:
        self._device, self._library = device, cards.load_driver()
        self._stream, self._graphs = ctypes.c_void_p(), set[int | None]()
        self._pinned: dict[int, np.ndarray] = {}
        device.select()
        self._call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[tuple[ctypes.c_void_p, ctypes.c_void_p]]:
        """Yield the capturing stream, and a handle that holds the graph once the context ends."""
        captured, graph = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuStreamBeginCapture_v2", self._stream, _RELAXED)
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: captured and self._library.cuGraphDestroy(captured))
            try:
                yield self._stream, graph
            finally:
                self._call("cuStreamEndCapture", self._stream, ctypes.byref(captured))
            flags = ctypes.c_uint64(0)
            self._call("cuGraphInstantiateWithFlags", ctypes.byref(graph), captured, flags)
        self._graphs.add(graph.value)

    def copy(self, direction: str, to: int, source: int, size: int) -> None:
        numbers = map(ctypes.c_uint64, (to, source, size))
        self._call(f"cuMemcpy{direction}Async_v2", *numbers, self._stream)

    def pinned(self, size: int) -> np.ndarray:
        """A buffer of pinned host memory. Calls with the same size get the same buffer."""
        if size not in self._pinned:
            start = ctypes.POINTER(ctypes.c_uint8)()
            self._call("cuMemAllocHost_v2", ctypes.byref(start), ctypes.c_size_t(size))
            self._pinned[size] = np.ctypeslib.as_array(start, (size,))
        return self._pinned[size]

    def launch(self, graph: ctypes.c_void_p) -> None:
        self._call("cuGraphLaunch", graph, None)
        self._call("cuStreamSynchronize", None)

    def destroy(self, graph: ctypes.c_void_p) -> None:
        self._graphs.remove(graph.value)
        self._library.cuGraphExecDestroy(graph)

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # After a crash, every call to the card fails.
            self._device.select()
        for graph in list(self._graphs):
            self.destroy(ctypes.c_void_p(graph))
        for memory in self._pinned.values():
            self._library.cuMemFreeHost(ctypes.c_void_p(memory.ctypes.data))
        self._library.cuStreamDestroy_v2(self._stream)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function}: {cards.error_name(self._library, status)}")
