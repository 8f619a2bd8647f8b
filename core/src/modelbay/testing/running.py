"""A compiled model, driven step by step without the engine, and the measure of its errors."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelbay.pipeline.prepare import Prepared
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Capacity, Chunk
from modelbay.runtime.threads import ThreadPool
from modelbay.target import PAGE

PROSE = Path(__file__).with_name("prose.txt")


def row_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row, the length of the difference over that of `theirs`; infinite for a NaN."""
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(ours - theirs, axis=1) / (np.linalg.norm(theirs, axis=1) + 1e-20)
    return np.where(np.isfinite(errors), errors, np.inf)


def error_of(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(row_errors(ours, theirs).mean()) if ours.shape == theirs.shape else np.inf


class Running:
    def __init__(self, runner: LocalRunner, pages_each: int) -> None:
        self.runner, self._pages_each = runner, pages_each

    def step(self, pieces: Sequence[tuple[Sequence[int], int, int]]) -> Any:
        """The last block's rows for a range (ids, start, stop) of each sequence."""
        chunks = []
        for number, (ids, start, stop) in enumerate(pieces):
            pages = range(number * self._pages_each, (number + 1) * self._pages_each)
            chunks.append(Chunk(ids[start:stop], start, len(ids), [pages]))
        return self.runner.forward(chunks)

    def logits(self, ids: Sequence[int], cuts: Sequence[int] = ()) -> np.ndarray:
        """The logits after each token. A new step begins at each of `cuts`."""
        ranges = itertools.pairwise([0, *cuts, len(ids)])
        return np.concatenate([self._logits(self.step([(ids, a, b)])) for a, b in ranges])

    def batch_logits(self, sequences: Sequence[Sequence[int]]) -> np.ndarray:
        """The same for sequences that share their steps: all but the last token, then that one."""
        first = self._logits(self.step([(ids, 0, len(ids) - 1) for ids in sequences]))
        last = self._logits(self.step([(ids, len(ids) - 1, len(ids)) for ids in sequences]))
        ends = np.cumsum([len(ids) - 1 for ids in sequences])
        return np.insert(first, ends, last, axis=0)

    def _logits(self, x: Any) -> np.ndarray:
        return self.runner.logits(x, range(x.shape[0])).copy()


@contextlib.contextmanager
def running(
    model: Prepared,
    length: int,
    sequences: int = 1,
    threads: int = 1,
    kind: type[LocalRunner] = LocalRunner,
) -> Iterator[Running]:
    """With room for `sequences` of `length` tokens."""
    pages_each = -(-length // PAGE)
    runner = model.start(Capacity([pages_each * sequences]), kind)
    with contextlib.closing(ThreadPool(threads)) as pool, pool.attached():
        yield Running(runner, pages_each)
