"""One step of a model: a flat run of tokens from any number of sequences, through every block."""

import itertools
import math
import mmap
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.manifest import Call, Manifest
from modelbay.plugin import Rope
from modelbay.runtime import ffi, threads
from modelbay.runtime.device import Device
from modelbay.target import PAGE

_CPU, _PLAIN_ALLOCATOR = 1, 1  # TVM's pooled allocator keeps a buffer for every size it has seen.


@attrs.frozen
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    length: int
    """The length of the whole sequence, on which longrope depends."""
    pages: Sequence[int]
    embedded: Sequence[tuple[int, np.ndarray]] = ()
    """Rows that replace the embeddings from an offset in the chunk on."""


class Runner:
    """A library with its weights and its KV pages. Call it from inside `ThreadPool.attached`."""

    def __init__(
        self,
        manifest: Manifest,
        library: Path,
        weights: Path,
        vocab_size: int,
        pages: int,
        device: Device | None = None,
    ) -> None:
        threads.install(library / "pool.o")
        self._machine = ffi.load_library(library)["vm_load_executable"]()
        self._machine["vm_initialization"](_CPU, 0, _PLAIN_ALLOCATOR)
        self._weights = _map_weights(manifest, weights)
        self._names = {
            w.data_ptr(): m.parameter for w, m in zip(self._weights, manifest.weights, strict=True)
        }
        self.library_seconds = 0.0
        """Time spent inside the library so far."""
        self._vocab_size, self._page_count = vocab_size, pages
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
                watcher(name, arguments, before)
            return 0

        self._machine["set_instrument"](hook if watcher else None)

    def parameter_of(self, weight: Any) -> str | None:
        return self._names.get(weight.data_ptr())

    def forward(self, chunks: Sequence[Chunk], hidden: np.ndarray | None = None) -> Any:
        """Add the chunks to the cache; return the last block's rows, for `logits` and `states`.

        A later stage of a pipeline starts from the `hidden` rows of the one before.
        """
        ids = np.fromiter(itertools.chain.from_iterable(c.tokens for c in chunks), np.int64)
        supplied = self._supply(chunks, ids)
        x = (
            self._embedded(chunks, ids, supplied)
            if hidden is None
            else ffi.tensor(hidden, "float32")
        )
        start = time.perf_counter()
        for block in self._blocks:
            x = block(supplied, x)
        self.library_seconds += time.perf_counter() - start
        return x

    def to_host(self, x: Any) -> np.ndarray:
        """The rows that `forward` returned."""
        return np.from_dlpack(x)

    def logits(self, x: Any, rows: Sequence[int]) -> np.ndarray:
        pick, start = self._pick(x, rows), time.perf_counter()
        logits = self._head((), x, pick)
        self.library_seconds += time.perf_counter() - start
        return np.from_dlpack(logits)

    def states(self, x: Any, rows: Sequence[int]) -> np.ndarray:
        """The final hidden states of some rows."""
        return np.from_dlpack(self._finish((), x, self._pick(x, rows)))

    def embed_picture(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        assert self._picture is not None
        inputs = (ffi.tensor(arrays[name], dtype) for name, dtype in self._picture_inputs.items())
        return np.from_dlpack(self._picture((), *inputs))

    def _embedded(self, chunks: Sequence[Chunk], ids: np.ndarray, supplied: list[Any]) -> Any:
        x, row = self._embed(supplied, ffi.tensor(ids, "int32")), 0
        for chunk in chunks:
            for offset, rows in chunk.embedded:
                np.from_dlpack(x)[row + offset : row + offset + len(rows)] = rows
            row += len(chunk.tokens)
        return x

    def _pick(self, x: Any, rows: Sequence[int]) -> Any:
        if not 0 <= min(rows) <= max(rows) < x.shape[0]:
            raise IndexError("a row outside the step")
        return ffi.tensor(rows, "int32")

    def _supply(self, chunks: Sequence[Chunk], ids: np.ndarray) -> list[Any]:
        counts = [len(chunk.tokens) for chunk in chunks]
        positions = np.concatenate([np.arange(c.start, c.start + len(c.tokens)) for c in chunks])
        sequences = np.repeat(np.arange(len(chunks)), counts)
        used = [-(-(chunk.start + len(chunk.tokens)) // PAGE) for chunk in chunks]
        table = np.zeros((len(chunks), max(used)), np.int64)
        for row, chunk, count in zip(table, chunks, used, strict=True):
            if len(chunk.pages) < count:
                raise IndexError("a chunk has too few pages")
            row[:count] = chunk.pages[:count]
        # Kernels check no index.
        for values, limit in ((ids, self._vocab_size), (table, self._page_count)):
            if not 0 <= values.min() <= values.max() < limit:
                raise IndexError("a token id or a page is out of range")

        def make(need: Any) -> Any:
            if isinstance(need, Rope):
                lengths = np.repeat([chunk.length for chunk in chunks], counts)
                return ffi.tensor(need.angles(positions, lengths), "float32")
            if need == "rows":
                return ffi.tensor(np.stack([positions, sequences], axis=1), "int32")
            return ffi.tensor(table if need == "table" else positions, "int32")

        return [make(need) for need in self._shared]

    def _bind(self, call: Call) -> "_Function":
        arguments: list[Any] = []
        holes = []
        for place, need in enumerate(call.inputs):
            if need["kind"] == "pages":
                arguments.append(_untouched([self._page_count, *need["shape"]], need["dtype"]))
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


def _map_weights(manifest: Manifest, file: Path) -> list[Any]:
    memory = np.memmap(file, np.uint8, "r")
    return [
        ffi.view(np.ndarray(weight.shape, weight.dtype, memory, offset))
        for weight, offset in zip(manifest.weights, manifest.weight_offsets, strict=True)
    ]


def _untouched(shape: list[int], dtype: str) -> Any:
    """Zeros that take memory only where they are written."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    return ffi.view(np.ndarray(shape, dtype, memory))
