"""Fills files with arrays that are made a few at a time, so that no model is ever in memory."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from modelbay import progress
from modelbay.checkpoint.pickled import close_pickled

Piece = Callable[[], Sequence[tuple[int, np.ndarray]]]
"""Makes a few arrays, each with its offset in a file."""


def write_pieces(
    files: Mapping[Path, Sequence[Piece]], title: str, size: int, threads: int
) -> None:
    """Run the pieces on several threads, and write their arrays into the existing files."""

    def write(job: tuple[Path, Piece]) -> int:
        with np.errstate(all="ignore"):
            parts = job[1]()
        with job[0].open("r+b") as file:
            for offset, array in parts:
                file.seek(offset)
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return sum(array.nbytes for _, array in parts)

    jobs = [(path, piece) for path, pieces in files.items() for piece in pieces]
    pool = concurrent.futures.ThreadPoolExecutor(min(threads, 8))
    # BLAS's own threads would only fight with ours.
    with progress.bar(title, size, unit="B", unit_scale=True) as bar, threadpool_limits(1):
        try:
            for written in pool.map(write, jobs):
                bar.update(written)
        finally:
            pool.shutdown(cancel_futures=True)
            close_pickled()
