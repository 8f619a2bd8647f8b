"""Where the time of a step goes: to each kernel, to the virtual machine, or to Python."""

import collections
import statistics
import time
from collections.abc import Sequence
from typing import Any

from modelbay.bench.speed import Workload, run_once
from modelbay.engine.api.sync import Engine
from modelbay.runtime.runner import LocalRunner

_Step = collections.Counter[str]


def profile(engine: Engine, work: Workload, temperature: float) -> dict[str, Any]:
    """Milliseconds in a typical step, or in the whole prompt if that is what `work` times.

    The kernels are timed in a run of their own, since watching them slows the step down.
    """
    runner = _runner(engine)
    plain = _steps(engine, work, temperature, lambda step: None)
    steps = _steps(engine, work, temperature, lambda step: runner.watch(_Clock(step)))
    runner.watch(None)

    def typical(some: list[_Step], name: str) -> float:
        values = [step[name] * 1e3 for step in some]
        return statistics.median(values[-work.steps :]) if work.steps else sum(values)

    names = {name for step in steps for name in step} - {"step", "library"}
    whole, library = typical(plain, "step"), typical(plain, "library")
    kernels = {name: ms for name in names if (ms := typical(steps, name)) > whole / 500}
    return {
        "step_ms": whole,
        "library_ms": library,
        "python_ms": whole - library,
        "kernel_ms": dict(sorted(kernels.items(), key=lambda entry: -entry[1])),
    }


def _runner(engine: Engine) -> LocalRunner:
    runner = engine._model.runner
    assert isinstance(runner, LocalRunner)
    return runner


def _steps(engine: Engine, work: Workload, temperature: float, begin: Any) -> list[_Step]:
    """Run a workload with a stopwatch on each step of the engine."""
    scheduler, runner = engine._model.loop.live_scheduler(), _runner(engine)
    steps: list[_Step] = []
    ordinary = scheduler.step

    def timed() -> None:
        step: _Step = collections.Counter()
        begin(step)
        start, inside = time.perf_counter(), runner.library_seconds
        ordinary()
        step.update(
            {"step": time.perf_counter() - start, "library": runner.library_seconds - inside}
        )
        steps.append(step)

    setattr(scheduler, "step", timed)  # noqa: B010
    try:
        run_once(engine, work, temperature)
    finally:
        delattr(scheduler, "step")
    return steps


class _Clock:
    def __init__(self, step: Any) -> None:
        self._step, self._start = step, 0.0

    def __call__(self, kernel: str, arguments: Sequence[Any], before: bool) -> None:
        if before:
            self._start = time.perf_counter()
        else:
            self._step[kernel] += time.perf_counter() - self._start
