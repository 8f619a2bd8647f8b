"""Drives a compiled model step by step without the engine, and measures its errors."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from modelbay.engine.batching.sequence import ChunkState
from modelbay.engine.batching.sequence import Sequence as Tokens
from modelbay.manifest import LOGITS, SCORES, Manifest
from modelbay.pipeline.prepare import Prepared
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Chunk, Step, StepResult
from modelbay.runtime.threads import ThreadPool

PROSE = Path(__file__).with_name("prose.txt")


def row_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Each row's relative L2 error against `theirs`. A NaN gives infinity."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-20)
    return np.where(np.isfinite(errors), errors, np.inf)


def error_of(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The mean relative error of the rows, or infinity if the shapes differ."""
    return float(row_errors(ours, theirs).mean()) if ours.shape == theirs.shape else np.inf


def main_entry_point(manifest: Manifest) -> str:
    return next(name for name in (LOGITS, *manifest.entry_points) if name in manifest.entry_points)


class StepDriver:
    """Submits steps straight to a runner, with KV pages and state slots reserved beforehand."""

    def __init__(self, runner: LocalRunner, reservation: Reservation, manifest: Manifest) -> None:
        self.runner, self._reservation, self._manifest = runner, reservation, manifest

    def step(self, ids: Sequence[int], start: int, stop: int, **wanted: Any) -> StepResult:
        """Run a range of the sequence. `wanted` are the fields of a `Step` that ask for rows."""
        return self._run(Step([self._reservation.chunk(0, ids, start, stop)], **wanted))

    def logits(self, ids: Sequence[int], cuts: Sequence[int] = ()) -> np.ndarray:
        """The logits after each token. A new step begins at each of `cuts`."""
        return self.outputs(ids, cuts, LOGITS)

    def outputs(
        self, ids: Sequence[int], cuts: Sequence[int] = (), entry_point: str | None = None
    ) -> np.ndarray:
        """Like `logits`, for any entry point (default: the main one). Encoders ignore `cuts`."""
        ranges = itertools.pairwise(
            [0, *(() if self._manifest.whole_sequences else cuts), len(ids)]
        )
        chunks = (self._reservation.chunk(0, ids, start, stop) for start, stop in ranges)
        return np.concatenate([self._all_rows([chunk], entry_point) for chunk in chunks])

    def score(self, ids: Sequence[int], second_text: int) -> np.ndarray:
        """A cross-encoder's score as [1, 1]. The second text begins at the index `second_text`."""
        chunk = attrs.evolve(self._reservation.chunk(0, ids, 0, len(ids)), second_text=second_text)
        return self._all_rows([chunk], SCORES)[:1]

    def prompt(self, sequence: Tokens) -> np.ndarray:
        """The logits after each token of a prompt with pictures."""
        own = self._reservation.chunk(0, ids := sequence.tokens, 0, len(ids))
        state = ChunkState([list(pages) for pages in own.pages], None, dict(own.saves))
        return self._all_rows([sequence.chunk(0, ids, state)], LOGITS)

    def together(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        """The main entry point's rows for whole sequences that share one step."""
        return self._all_rows(
            [self._reservation.chunk(n, x, 0, len(x)) for n, x in enumerate(sequences)]
        )

    def _all_rows(self, chunks: Sequence[Chunk], entry_point: str | None = None) -> np.ndarray:
        name = entry_point or main_entry_point(self._manifest)
        rows = range(sum(len(chunk.tokens) for chunk in chunks))
        result = self._run(Step(chunks, outputs={name: rows}))
        return result.logits if name == LOGITS else result.outputs[name]

    def _run(self, step: Step) -> StepResult:
        result = self.runner.run(step)
        for error in result.errors.values():
            raise error
        return result


@contextlib.contextmanager
def running(
    model: Prepared, length: int, threads: int = 1, sequences: int = 1
) -> Iterator[StepDriver]:
    """Start a model with enough KV cache for `sequences` sequences of `length` tokens."""
    reservation = Reservation(model.library.manifest, sequences, length)
    runner = model.start(reservation.capacity)
    with contextlib.closing(ThreadPool(threads)) as pool, pool.attached():
        yield StepDriver(runner, reservation, model.library.manifest)
