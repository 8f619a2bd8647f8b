"""Where the time of a step goes: to each kernel, to the virtual machine, or to Python."""

import collections
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypedDict

from modelbay.bench.speed import Workload, run_once
from modelbay.engine.api.sync import Engine
from modelbay.runtime.runner import LocalRunner

_Step = collections.defaultdict[str, float]
"""The seconds of one step: in all (`step`), in compiled code (`library`), and in each kernel."""


class StepProfile(TypedDict):
    step_ms: float
    library_ms: float
    python_ms: float
    kernel_ms: dict[str, float]


def profile(engine: Engine, work: Workload, temperature: float) -> StepProfile:
    """The milliseconds of the median decode step, or of the whole prefill if `work` has no steps.

    The kernels are timed in a separate run, since watching them slows the step down.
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


def _steps(
    engine: Engine, work: Workload, temperature: float, begin: Callable[[_Step], None]
) -> list[_Step]:
    """Run a workload and time each step of the engine. `begin` is called before each."""
    scheduler, runner = engine._model.loop.live_scheduler(), _runner(engine)
    steps: list[_Step] = []
    ordinary = scheduler.step

    def timed() -> None:
        step: _Step = collections.defaultdict(float)
        begin(step)
        start, inside = time.perf_counter(), runner.library_seconds
        ordinary()
        step["step"] = time.perf_counter() - start
        step["library"] = runner.library_seconds - inside
        steps.append(step)

    setattr(scheduler, "step", timed)  # noqa: B010
    try:
        run_once(engine, work, temperature)
    finally:
        delattr(scheduler, "step")
    return steps


class _Clock:
    """A watcher for `LocalRunner.watch` that adds each kernel's time to a step."""

    def __init__(self, step: _Step) -> None:
        self._step, self._start = step, 0.0

    def __call__(self, kernel: str, arguments: Sequence[object], before: bool) -> None:
        if before:
            self._start = time.perf_counter()
        else:
            self._step[kernel] += time.perf_counter() - self._start
