"""One step of a model: a flat run of tokens from any number of sequences, through every block."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.manifest import Call, Manifest
from modelbay.plugin import Rope
from modelbay.runtime import ffi, threads
from modelbay.runtime.device import Device
from modelbay.runtime.memory import memory_of
from modelbay.runtime.step import Capacity, Chunk, Draw, Step, StepResult
from modelbay.target import PAGE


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
    ) -> None:
        self.chooses_tokens = device is not None and device.is_gpu
        """Whether `choose` can be used."""
        if not self.chooses_tokens:
            threads.install(library / "pool.o")
        self._memory = memory_of(device)
        self._machine = ffi.load_library(library)["vm_load_executable"]()
        self._machine["vm_initialization"](*self._memory.machine_settings)
        self._weights = self._memory.weights(manifest, weights)
        self._names = {
            w.data_ptr(): m.parameter for w, m in zip(self._weights, manifest.weights, strict=True)
        }
        self.library_seconds = 0.0
        """Time spent inside the library so far."""
        self.vocab_size, self._page_count = vocab_size, capacity.pages[0]
        self._shared: list[Any] = []  # What each step must supply: a kind of input, or a rope.
        ends: list[Any] = [
            call and self._bind(call) for call in (manifest.embed, manifest.finish, manifest.head)
        ]
        self._embed, self._finish, self._head = ends
        self._blocks = [self._bind(call) for call in manifest.blocks]
        self._picture = self._bind(manifest.picture) if manifest.picture else None
        self._picture_inputs = manifest.picture_inputs

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length is rotated by longrope's long factors."""
        return any(isinstance(need, Rope) and need.is_long(length) for need in self._shared)

    def watch(self, watcher: Callable[[str, Sequence[Any], bool], None] | None) -> None:
        """Have `watcher(kernel, arguments, before)` called before and after each kernel."""

        def hook(function: Any, name: str, before: bool, result: Any, *arguments: Any) -> int:
            if watcher and not name.startswith("vm."):
                self._memory.wait()
                watcher(name, arguments, before)
            return 0

        self._machine["set_instrument"](hook if watcher else None)

    def parameter_of(self, weight: Any) -> str | None:
        return self._names.get(weight.data_ptr())

    def submit(self, step: Step) -> Future[StepResult]:
        future: Future[StepResult] = Future()
        future.set_result(self.run(step))
        return future

    def run(self, step: Step) -> StepResult:
        x = self.forward(step.chunks, step.streams["hidden"] if step.streams else None)
        if self._finish is None:
            return StepResult(streams={"hidden": ffi.read(x)})
        outputs: dict[str, Any] = {}
        if step.logits:
            outputs["logits"] = self.logits(x, step.logits)
        if step.states:
            outputs["states"] = self.states(x, step.states)
        if step.draws:
            outputs["tokens"] = self.choose(x, list(step.draws), list(step.draws.values()))
        return StepResult(**outputs)

    def close(self) -> None:
        """No result is ever waited for."""

    def forward(self, chunks: Sequence[Chunk], hidden: np.ndarray | None = None) -> Any:
        """Add the chunks to the cache; return the last block's rows, for `logits` and `states`.

        A later stage of a pipeline starts from the `hidden` rows of the one before.
        """
        ids = np.fromiter(itertools.chain.from_iterable(c.tokens for c in chunks), np.int64)
        self._memory.expect("step", len(ids))
        supplied = self._supply(chunks, ids)
        x = (
            self._embedded(chunks, ids, supplied)
            if hidden is None
            else self._memory.lend("hidden", hidden, "float32")
        )
        start = time.perf_counter()
        for block in self._blocks:
            x = block(supplied, x)
        self.library_seconds += time.perf_counter() - start
        return x

    def logits(self, x: Any, rows: Sequence[int]) -> np.ndarray:
        pick, start = self._pick(x, rows), time.perf_counter()
        logits = ffi.read(self._head((), x, pick))
        self.library_seconds += time.perf_counter() - start
        return logits

    def choose(self, x: Any, rows: Sequence[int], draws: Sequence[Draw]) -> list[int]:
        """A token for each row, without fetching the logits; -1 if they are not numbers."""
        pick, start = self._pick(x, rows), time.perf_counter()
        given = self._memory.lend("draws", draws, "float32")
        tokens = ffi.read(self._machine["choose"](self._head((), x, pick), given))
        self.library_seconds += time.perf_counter() - start
        return tokens.tolist()

    def states(self, x: Any, rows: Sequence[int]) -> np.ndarray:
        """The final hidden states of some rows."""
        return ffi.read(self._finish((), x, self._pick(x, rows)))

    def embed_picture(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        assert self._picture is not None
        inputs = (self._memory.copy(arrays[n], dtype) for n, dtype in self._picture_inputs.items())
        embeddings = ffi.read(self._picture((), *inputs))
        self._memory.tidy()
        return embeddings

    def _embedded(self, chunks: Sequence[Chunk], ids: np.ndarray, supplied: list[Any]) -> Any:
        x, row = self._embed(supplied, self._memory.lend("ids", ids, "int32")), 0
        for chunk in chunks:
            for offset, rows in chunk.embedded:
                ffi.write(x, rows, row + offset)
            row += len(chunk.tokens)
        return x

    def _pick(self, x: Any, rows: Sequence[int]) -> Any:
        if not 0 <= min(rows) <= max(rows) < x.shape[0]:
            raise IndexError("a row outside the step")
        self._memory.expect("pick", len(rows))
        return self._memory.lend("pick", rows, "int32")

    def _supply(self, chunks: Sequence[Chunk], ids: np.ndarray) -> list[Any]:
        counts = [len(chunk.tokens) for chunk in chunks]
        positions = np.concatenate([np.arange(c.start, c.start + len(c.tokens)) for c in chunks])
        sequences = np.repeat(np.arange(len(chunks)), counts)
        used = [-(-(chunk.start + len(chunk.tokens)) // PAGE) for chunk in chunks]
        table = np.zeros((len(chunks), max(used)), np.int64)
        for row, chunk, count in zip(table, chunks, used, strict=True):
            if len(chunk.pages[0]) < count:
                raise IndexError("a chunk has too few pages")
            row[:count] = chunk.pages[0][:count]
        # Kernels check no index.
        for values, limit in ((ids, self.vocab_size), (table, self._page_count)):
            if not 0 <= values.min() <= values.max() < limit:
                raise IndexError("a token id or a page is out of range")

        def make(need: Any) -> Any:
            if isinstance(need, Rope):
                lengths = np.repeat([chunk.length for chunk in chunks], counts)
                return self._memory.lend(need, need.angles(positions, lengths), "float32")
            if need == "rows":
                return self._memory.lend(need, np.stack([positions, sequences], axis=1), "int32")
            return self._memory.lend(need, table if need == "table" else positions, "int32")

        return [make(need) for need in self._shared]

    def _bind(self, call: Call) -> "_Function":
        arguments: list[Any] = []
        holes = []
        for place, need in enumerate(call.inputs):
            if need["kind"] == "pages":
                shape = [self._page_count, *need["shape"]]
                arguments.append(self._memory.pages(shape, need["dtype"]))
                continue
            key = Rope(**need["rope"]) if need["kind"] == "angles" else need["kind"]
            if key not in self._shared:
                self._shared.append(key)
            holes.append((place, self._shared.index(key)))
            arguments.append(None)
        arguments += [self._weights[number] for number in call.weights]
        return _Function(self._machine[call.function], arguments, holes)


@attrs.frozen
class _Function:
    """A function of the library with its lasting arguments, and holes for those of a step."""

    compiled: Any
    arguments: list[Any]
    holes: list[tuple[int, int]]

    def __call__(self, supplied: Sequence[Any], *main: Any) -> Any:
        for place, source in self.holes:
            self.arguments[place] = supplied[source]
        return self.compiled(*main, *self.arguments)
