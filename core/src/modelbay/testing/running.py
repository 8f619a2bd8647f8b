"""A compiled model, driven step by step without the engine, and the measure of its errors."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelbay.pipeline.prepare import Prepared
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Step, StepResult
from modelbay.runtime.threads import ThreadPool

PROSE = Path(__file__).with_name("prose.txt")


def row_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row, the length of the difference over that of `theirs`; infinite for a NaN."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-20)
    return np.where(np.isfinite(errors), errors, np.inf)


def error_of(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(row_errors(ours, theirs).mean()) if ours.shape == theirs.shape else np.inf


class Running:
    def __init__(self, runner: LocalRunner, room: Reservation) -> None:
        self.runner, self._room = runner, room

    def step(self, ids: Sequence[int], start: int, stop: int, **wanted: Any) -> StepResult:
        """Run a range of the sequence. `wanted` are the fields of a `Step` that ask for rows."""
        result = self.runner.run(Step([self._room.chunk(0, ids, start, stop)], **wanted))
        for error in result.errors.values():
            raise error
        return result

    def logits(self, ids: Sequence[int], cuts: Sequence[int] = ()) -> np.ndarray:
        """The logits after each token. A new step begins at each of `cuts`."""
        ranges = itertools.pairwise([0, *cuts, len(ids)])
        return np.concatenate([self.step(ids, a, b, logits=range(b - a)).logits for a, b in ranges])


@contextlib.contextmanager
def running(
    model: Prepared,
    length: int,
    threads: int = 1,
) -> Iterator[Running]:
    """With room for one sequence of `length` tokens."""
    room = Reservation(model.library.manifest, 1, length)
    runner = model.start(room.capacity)
    with contextlib.closing(ThreadPool(threads)) as pool, pool.attached():
        yield Running(runner, room)
