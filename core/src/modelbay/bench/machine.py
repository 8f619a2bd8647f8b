"""Measures this machine's memory bandwidth and int8 throughput, which bound a model's speed."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from modelbay import cache
from modelbay.errors import ModelbayError
from modelbay.runtime import ffi
from modelbay.runtime.threads import ThreadPool
from modelbay.system.child import Child, ChildError
from modelbay.target import SLICES, Isa

_COMPILER = Path(__file__).parent.parent / "compiler"
_MEMORY_WORDS = 1 << 19  # For each slice: 512 MiB in all, far more than a cache holds.
_PRODUCT_STEPS, _CHAINS = 4096, 8


def limit_kernels(isa: Isa) -> Path:
    """The object file of the measuring kernels, compiled once and cached."""

    def make(out: Path) -> None:
        try:
            with Child("modelbay.compiler.limits") as compiler:
                compiler.call(isa.name, str(out / "limits.o"))
        except ChildError as error:
            raise ModelbayError(f"The compiler failed: {error}.") from error

    folder = cache.entry("limits", cache.key_of(isa, cache.code_digest(_COMPILER)), make)
    return folder / "limits.o"


def measure_limits(isa: Isa, threads: int) -> dict[str, float]:
    """Each limit as the best of several runs. A model must have loaded the thread pool's code."""
    kernels = ffi.load_objects([limit_kernels(isa)])
    memory = ffi.tensor(np.broadcast_to(np.int32(1), (SLICES, _MEMORY_WORDS)), "int32")
    values = ffi.tensor(np.ones(_PRODUCT_STEPS), "int32")
    sums = ffi.tensor(np.zeros((SLICES, 16)), "int32")
    products = ffi.tensor(np.zeros((SLICES, _CHAINS, isa.lanes)), "int32")
    with contextlib.closing(ThreadPool(threads)) as pool, pool.attached():
        reading = _best(lambda: kernels["read_memory"](memory, sums), 12)
        multiplying = _best(lambda: kernels["multiply"](values, products), 200)
    operations = SLICES * _PRODUCT_STEPS * _CHAINS * isa.lanes * 4 * 2
    return {
        "memory_gb_per_s": SLICES * _MEMORY_WORDS * 4 / reading / 1e9,
        "int8_gops": operations / multiplying / 1e9,
    }


def _best(run: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
