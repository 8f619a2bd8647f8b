"""Runs the workloads of `modelbay bench`, and gathers the figures into one report."""

from collections.abc import Mapping
from typing import Any

from modelbay.bench import machine
from modelbay.bench.profile import profile
from modelbay.bench.speed import Workload, measure, run_once
from modelbay.engine.api.sync import Engine
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.manifest import LOGITS
from modelbay.progress import notice
from modelbay.system import native
from modelbay.target import ISAS


def benchmark(
    engine: Engine,
    workloads: Mapping[str, Workload],
    temperature: float,
    rounds: int,
    profiled: bool,
) -> dict[str, Any]:
    model, tests = engine._model, {}
    if profiled and model.report_workers:
        raise RequestError("--profile times the kernels of one process. Leave out the workers.")
    for name, work in workloads.items():
        if work.sequences > model.options.max_num_sequence:
            raise RequestError(f"{name} needs max_num_sequence={work.sequences} in --overrides.")
    native.reset_peak_memory()
    run_once(engine, Workload(1, 4, 2), temperature)  # Brings the weights into memory.
    for name, work in workloads.items():
        if work.prompt + work.steps + 1 > model.budget.context:
            notice(f"{name} is left out: the context holds only {model.budget.context} tokens.")
            continue
        notice(f"Measuring {name}...")
        tests[name] = measure(engine, work, temperature, rounds)
        tests[name] |= work_done(model, work, tests[name]["tokens_per_s"])
    report = {
        "model": model.name,
        "quantization": model.manifest.quantization,
        "instruction_set": model.manifest.target,
        "threads": model.threads,
        "weight_bytes": model.manifest.weight_bytes,
        "peak_memory_bytes": native.peak_memory(),
        "tests": tests,
    }
    if model.report_workers:
        report["workers"] = workers = model.report_workers()
        report["instruction_set"] = ", ".join(sorted({worker["target"] for worker in workers}))
    if profiled:
        notice("Profiling...")
        report["profile"] = {name: profile(engine, workloads[name], temperature) for name in tests}
        if isa := ISAS.get(model.manifest.target):
            report["limits"] = machine.measure_limits(isa, model.threads)
    return report


def work_done(model: RunningModel, work: Workload, tokens_per_s: float) -> dict[str, float]:
    """The GOPS spent on the weights and, for decode, the GB/s read from weights and cache."""
    manifest = model.manifest
    sizes = {parameter.names[0]: parameter.size for parameter in manifest.parameters}
    calls = [*manifest.blocks, manifest.entry_points[LOGITS]] if work.steps else manifest.blocks
    used = [manifest.weights[number] for call in calls for number in call.weights]
    products = sum(sizes[weight.parameter] * weight.share_used(1) for weight in used)
    rates = {"gops": 2 * products * tokens_per_s / 1e9}
    if work.steps:
        read = sum(weight.nbytes * weight.share_used(work.sequences) for weight in used)
        read += work.sequences * manifest.state_bytes(work.prompt + work.steps // 2)
        rates["gb_per_s"] = read * tokens_per_s / work.sequences / 1e9
    return rates
