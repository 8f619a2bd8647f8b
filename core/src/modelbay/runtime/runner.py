"""Runs a model's steps in this process, each as one compiled call over all of its tokens."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np

from modelbay.errors import ModelbayError
from modelbay.manifest import LOGITS, TOKENS, Call, Manifest
from modelbay.manifest.inputs import (
    BlockNumber,
    Factor,
    RowField,
    RowTable,
    StateTensor,
)
from modelbay.manifest.states import PagedState
from modelbay.runtime import ffi, threads
from modelbay.runtime.device import Device
from modelbay.runtime.graphs import CudaGraphs
from modelbay.runtime.inputs import StepArrays
from modelbay.runtime.machine import load_library, start_machine
from modelbay.runtime.memory import memory_of
from modelbay.runtime.step import Capacity, PageCopy, Step, StepResult
from modelbay.runtime.tower import Tower
from modelbay.target import FLOAT16_MAX

_GRAPH_ROWS = 128
"""The most rows in a step that runs as a CUDA graph. A larger step takes long enough to hide its
launches, and a graph would hold on to its memory."""
_ROW_TABLE = "row table"
"""The key under which a step returns its `RowTable`. No stream can have this name."""


class LocalRunner:
    """A library with its weights and its state. Call it from inside `ThreadPool.attached`."""

    def __init__(
        self,
        manifest: Manifest,
        library: Path,
        weights: Path,
        vocab_size: int,
        capacity: Capacity,
        device: Device | None = None,
        factors: Iterable[tuple[Factor, np.ndarray]] = (),
        borrowed: Mapping[int, ffi.Tensor] | None = None,
    ) -> None:
        """`borrowed` holds weights shared with another runner, by their numbers in `manifest`. The
        file `weights` lacks them."""
        self._manifest, self._capacity, self.vocab_size = manifest, capacity, vocab_size
        self.library_seconds = 0.0
        """Time spent inside the library so far."""
        if device is None or not device.is_gpu:
            threads.install(library / "pool.o")
        self._memory = memory_of(device)
        loaded = load_library(library)
        self._machine = start_machine(loaded, self._memory.machine_settings)
        self._graphs, self._watched = None, False
        # A shard's collectives run on the host in mid-step, which a CUDA graph cannot do.
        if device and device.has_graphs and not any(each.cut for each in manifest.parameters):
            self._graphs = CudaGraphs(device, library, self._memory.machine_settings)
        lent = borrowed or {}
        own = iter(self._memory.weights(manifest.without_weights(lent), weights))
        self._weights = [lent[n] if n in lent else next(own) for n in range(len(manifest.weights))]
        self._names = {
            w.data_ptr(): m.parameter for w, m in zip(self._weights, manifest.weights, strict=True)
        }
        self._factors = {each: self._memory.copy(words, "uint32") for each, words in factors}
        pages = dict(zip(manifest.windows, capacity.pages, strict=True))
        self._states = {}
        for number in {number for call in manifest.calls for number in call.states}:
            state = manifest.states[number]
            count = pages[state.window] if isinstance(state, PagedState) else capacity.slots
            self._states[number] = self._memory.state([count, *state.shape], state.dtype)
        bound = {call.number: self._bound_arguments(call) for call in manifest.calls}
        self._bound = ffi.array([bound.get(number) for number in range(manifest.step.calls)])
        self._tower: Tower | None = None
        if manifest.picture is not None:
            arguments = self._bound_arguments(manifest.picture)
            self._tower = Tower(manifest, loaded, self._memory, arguments)
        self._plans: dict[frozenset[str], tuple[ffi.Array, list[bool]]] = {}
        caches = {state.dtype for state in manifest.states if isinstance(state, PagedState)}
        # A GPU's float16 cache is typed as words, so any cache there may overflow. A CPU's int8 and
        # float32 caches cannot.
        may_overflow = caches if device and device.is_gpu else "float16" in caches
        self._overflow_at = manifest.step.inputs.index(RowTable()) if may_overflow else None
        last = manifest.calls[-1].number
        self._passed = {name for name, reader in manifest.step.streams.items() if reader > last}

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length is rotated by longrope's long factors."""
        return any(rope.is_long(length) for rope in self._manifest.ropes)

    def watch(self, watcher: Callable[[str, Sequence[ffi.Tensor], bool], None] | None) -> None:
        """Have `watcher(kernel, arguments, before)` called before and after each kernel."""
        functions = {call.function for call in self._manifest.calls}

        def hook(
            function: ffi.Function, name: str, before: bool, result: object, *arguments: ffi.Tensor
        ) -> int:
            if watcher and not name.startswith("vm.") and name not in functions:
                self._memory.wait()
                watcher(name, arguments, before)
            return 0

        self._watched = watcher is not None
        self._machine["set_instrument"](hook if watcher else None)

    def parameter_of(self, weight: ffi.Tensor) -> str | None:
        return self._names.get(weight.data_ptr())

    def weight(self, number: int) -> ffi.Tensor:
        return self._weights[number]

    def submit(self, step: Step) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        future.set_result(self.run(step))
        return future

    def run(self, step: Step) -> StepResult:
        manifest, memory = self._manifest, self._memory
        if manifest.whole_sequences and any(len(c.tokens) < c.length for c in step.chunks):
            raise IndexError("a model that keeps no cache takes whole sequences")
        arrays = StepArrays(step, manifest, self._capacity, self.vocab_size, bool(self._graphs))
        if step.copies:
            self._copy_pages(step.copies)
        wanted = step.rows_of if manifest.entry_points else {}
        runs, read = self._plan(kind := frozenset(wanted))
        inputs = zip(manifest.step.inputs, read, strict=True)
        given = [arrays.make(each) if is_read else None for each, is_read in inputs]
        for name in manifest.step.streams:
            given.append(np.asarray(step.streams[name], "f4") if name in step.streams else None)

        def work(
            machine: ffi.Module, tensors: Sequence[ffi.Tensor | None]
        ) -> dict[str, ffi.Tensor]:
            results = machine["step"](runs, self._bound, *tensors)
            made = zip(manifest.step.streams, results, strict=True)
            fetched = {n: x for n, x in made if x is not None and n in self._passed}
            if self._overflow_at is not None and tensors[self._overflow_at] is not None:
                fetched[_ROW_TABLE] = tensors[self._overflow_at]
            return fetched

        start, streams = time.perf_counter(), None
        if self._graphs and arrays.rows <= _GRAPH_ROWS and not self._watched:
            streams = self._graphs.run(kind, given, work)
        if streams is None:
            for name, rows in {"step": range(arrays.rows), **wanted}.items():
                memory.expect(name, len(rows))
            tensors = [None if x is None else memory.stage(n, x) for n, x in enumerate(given)]
            streams = {name: ffi.read(x) for name, x in work(self._machine, tensors).items()}
        errors = _overflows(streams.pop(_ROW_TABLE, None))
        self.library_seconds += time.perf_counter() - start

        outputs = {name: streams.pop(manifest.entry_points[name].outputs[0]) for name in wanted}
        return StepResult(
            logits=outputs.pop(LOGITS, np.empty((0, 0), np.float32)),
            tokens=outputs.pop(TOKENS).tolist() if TOKENS in outputs else (),
            outputs=outputs,
            errors=errors,
            # A stream that only passed through is still in an input buffer, which the next step
            # overwrites.
            streams={name: x.copy() if name in step.streams else x for name, x in streams.items()},
        )

    def embed_picture(self, arrays: Mapping[str, np.ndarray], tiles: int = 1) -> Future[np.ndarray]:
        assert self._tower is not None
        return self._tower.embed(arrays, tiles)

    def close(self) -> None:
        if self._tower is not None:
            self._tower.close()

    def _copy_pages(self, copies: Sequence[PageCopy]) -> None:
        for group, *pages in copies:
            if not all(0 <= page < self._capacity.pages[group] for page in pages):
                raise IndexError("a page is out of range")
            for number, tensor in self._states.items():
                state = self._manifest.states[number]
                if isinstance(state, PagedState) and state.window == self._manifest.windows[group]:
                    self._memory.copy_page(tensor, *pages)
        self._memory.wait()  # A graph runs on another stream.

    def _bound_arguments(self, call: Call) -> ffi.Array:
        arguments = []
        for each in call.inputs:
            if isinstance(each, StateTensor):
                arguments.append(self._states[each.number])
            elif isinstance(each, Factor):
                arguments.append(self._factors[each])
            elif isinstance(each, BlockNumber):
                arguments.append(self._memory.copy([each.number], "int32"))
        return ffi.array([*arguments, *(self._weights[number] for number in call.weights)])

    def _plan(self, wanted: frozenset[str]) -> tuple[ffi.Array, list[bool]]:
        """For the `wanted` entry points: which calls run, and which step inputs they read."""
        if wanted not in self._plans:
            manifest = self._manifest
            skipped = {c.number for name, c in manifest.entry_points.items() if name not in wanted}
            calls = {call.number: call for call in manifest.calls if call.number not in skipped}
            read = {each for call in calls.values() for each in call.inputs}
            runs = ffi.array([int(number in calls) for number in range(manifest.step.calls)])
            self._plans[wanted] = runs, [each in read for each in manifest.step.inputs]
        return self._plans[wanted]


def _overflows(table: np.ndarray | None) -> dict[int, ModelbayError]:
    """An error for each chunk whose keys or values overflowed, by the chunk's index."""
    if table is None or table[:, RowField.OVERFLOW].max() < 0:
        return {}
    return {
        int(row[RowField.CHUNK]): ModelbayError(
            f"The keys or values of block {row[RowField.OVERFLOW]} exceed {FLOAT16_MAX:,.0f}, "
            "the most that a float16 KV cache holds. Use --kv-cache-dtype float32."
        )
        for row in table[::-1]
        if row[RowField.OVERFLOW] >= 0
    }
