"""Steps as CUDA graphs: one launch, with one copy each way, in place of hundreds.

A graph holds bare addresses, and TVM's allocators free and move their buffers as they please. So a
step is captured from a second copy of the library, whose buffers come from `_Buffers`.
"""

import collections
import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.errors import ModelbayError
from modelbay.runtime import ffi
from modelbay.runtime.device import Device
from modelbay.runtime.inputs import power_of_two
from modelbay.runtime.machine import Loan, borrowing_machine
from modelbay.target import cards

Work = Callable[[Any, Sequence[Any]], Mapping[Any, Any]]
"""Takes a virtual machine and a tensor for each array. Gives the tensors that the host wants."""

_MOST_GRAPHS = 64
_NON_BLOCKING, _RELAXED = 1, 2  # Of a stream; and a capture that lets anyone allocate meanwhile.
_ALIGNMENT = 256


@attrs.frozen
class _Graph:
    handle: ctypes.c_void_p
    inputs: list[np.ndarray | None]
    outputs: dict[Hashable, np.ndarray]
    """Both lie in pinned memory, which other graphs use too."""


class Graphs:
    def __init__(self, device: Device, library: Path, machine_settings: Sequence[int]) -> None:
        self._device, self._driver, self._buffers = device, _Driver(device), _Buffers(device)
        self._machine = borrowing_machine(
            library, machine_settings, device.handle, self._buffers.take
        )
        self._graphs: collections.OrderedDict[Hashable, _Graph | None] = collections.OrderedDict()
        self._seen: collections.deque[Hashable] = collections.deque(maxlen=_MOST_GRAPHS)
        weakref.finalize(self, self._driver.close).atexit = False

    def run(
        self, kind: Hashable, arrays: Sequence[np.ndarray | None], work: Work
    ) -> dict[Any, np.ndarray] | None:
        """`None` if the caller must do the work itself. For one `kind` and the same shapes, it
        must be the same work. Capturing costs several steps' time, so a first sight is let pass."""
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
        """Nothing runs meanwhile, so a failure, such as a lack of memory, does no harm."""
        driver, buffers, device = self._driver, self._buffers, self._device.handle
        forms = [(each.shape, each.dtype) for each in arrays if each is not None]
        try:
            with driver.capturing() as (stream, graph), ffi.on_stream(device, stream):
                size, starts, given = self._exchange(forms)
                loan, places = buffers.take(size), zip(starts, given, strict=True)
                driver.copy("HtoD", loan.address, given[0].ctypes.data, size)
                pairs = [(0, None) if each is None else next(places) for each in arrays]
                tensors = [
                    None if x is None else loan.tensor(x.shape, x.dtype, device, at)
                    for at, x in pairs
                ]
                results = work(self._machine, tensors)
                forms = [(tuple(x.shape), np.dtype(str(x.dtype))) for x in results.values()]
                size, starts, wanted = self._exchange(forms)
                gathered = buffers.take(size).address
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
        """Arrays in one run of pinned memory: its size, where each starts, and the arrays."""
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
        *starts, size = np.cumsum([0, *(n + -n % _ALIGNMENT for n in sizes)]).tolist()
        memory = self._driver.pinned(_size_class(size))
        arrays = [np.ndarray(*form, memory, at) for form, at in zip(forms, starts, strict=True)]
        return size, starts, arrays


def _size_class(size: int) -> int:
    return power_of_two(max(size, 4096))


class _Buffers:
    """They stay while the graphs do. Only one graph runs at a time, so all share them."""

    def __init__(self, device: Device) -> None:
        self._handle, self._failure = device.handle, ""
        self._free: dict[int, list[Any]] = collections.defaultdict(list)

    def take(self, size: int) -> Loan:
        """It is free again once nothing refers to the loan. `check` tells of a failure, which
        could not be raised through the library's code."""
        free = self._free[size := _size_class(size)]
        try:
            buffer = free.pop() if free else ffi.allocate([size], "uint8", self._handle)
        except RuntimeError as error:
            self._failure = ffi.cause_of(error)
            return Loan(_ALIGNMENT)
        weakref.finalize(loan := Loan(buffer.data_ptr()), free.append, buffer).atexit = False
        return loan

    def check(self) -> None:
        if failure := self._failure:
            self._failure = ""
            raise ModelbayError(failure)


class _Driver:
    """NVIDIA's, and what has been made with it. Graphs run on the default stream, as all else."""

    def __init__(self, device: Device) -> None:
        self._device, self._library = device, cards.load_driver()
        self._stream, self._graphs = ctypes.c_void_p(), set[int | None]()
        self._pinned: dict[int, np.ndarray] = {}
        device.select()
        self._call("cuStreamCreate", ctypes.byref(self._stream), _NON_BLOCKING)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[tuple[ctypes.c_void_p, ctypes.c_void_p]]:
        """Gives the stream, and the handle that will be the graph's."""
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
        """The same for each size."""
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
        with contextlib.suppress(RuntimeError):  # After a crash, the card answers nothing.
            self._device.select()
        for graph in list(self._graphs):
            self.destroy(ctypes.c_void_p(graph))
        for memory in self._pinned.values():
            self._library.cuMemFreeHost(ctypes.c_void_p(memory.ctypes.data))
        self._library.cuStreamDestroy_v2(self._stream)

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function}: {cards.error_name(self._library, status)}")
