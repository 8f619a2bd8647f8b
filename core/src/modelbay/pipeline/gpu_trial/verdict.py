"""Runs a GPU's trial in a child process, caches the result, and may fall back to the CPU."""

import functools
import json
import pickle
import tempfile
from pathlib import Path

import attrs

from modelbay import cache, progress
from modelbay.errors import ModelbayError
from modelbay.pipeline.gpu_trial import steps
from modelbay.pipeline.library.compile import Architecture, Library, compile_library
from modelbay.pipeline.library.package import Package
from modelbay.quantization.schemes import Scheme
from modelbay.runtime.device import Device, open_device
from modelbay.system.child import Child, ChildError

_TIMEOUT_SECONDS = 600
_CODE = (Path(__file__).parent, Path(__file__).parents[2] / "runtime")


def verified_library(
    model: Architecture,
    scheme: Scheme,
    device: Device,
    *,
    shard: tuple[int, int] | None = None,
    package: Package | None = None,
) -> tuple[Device, Library]:
    """The device to run on, with its library. A GPU must first pass its trial.

    If it fails, the CPU replaces a GPU that was chosen automatically; otherwise, or with a
    `package` (a library for `device` that was compiled beforehand), the failure is raised.
    """
    build = functools.partial(compile_library, model, scheme, shard=shard)
    given = package.library() if package else None
    if not device.is_gpu:
        return device, given or build(device.target)
    cpu = open_device("cpu")
    # Compiled first, so that a fault of the plugin is not blamed on the GPU.
    on_cpu = (package and package.library_for_trial(cpu.target)) or build(cpu.target)
    try:
        library = given or build(device.target)
        trial = steps.Trial(device, library, on_cpu, model.config.vocab_size, scheme.layout)
        if (fault := _cached_fault(trial, model.name, scheme.name)) is None:
            return device, library
        error = ModelbayError(
            f"{device.name} failed its trial with {model.name} in {scheme.name}: {fault}\n"
            "Use --device cpu or another quantization, and please report this."
        )
        reason = f"It failed its trial with this model in {scheme.name}: {fault}"
    except ModelbayError as obstacle:
        error, reason = obstacle, str(obstacle)
    if given or not device.automatic:
        raise error
    progress.notice(said := f"Using the CPU ({cpu.target.name}) instead of {device.name}. {reason}")
    return attrs.evolve(cpu, fallback=said), on_cpu


def _cached_fault(trial: steps.Trial, model: str, quantization: str) -> str | None:
    """The trial's fault, if any. The trial runs only if the cache has no result for it."""

    def make(out: Path) -> None:
        progress.notice(f"Comparing {trial.device.name} with the CPU, once for this model...")
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            (out / "fault.json").write_text(json.dumps(run_in_child(trial, Path(scratch))))

    # The library's files stand for the model's sizes and formats, the compiler's code, and nvcc.
    files = [trial.library.folder / "manifest.json", *sorted(trial.library.folder.glob("*.o"))]
    built = cache.code_digest.__wrapped__(*files)
    key = cache.key_of(trial.device.make, trial.device.driver, built, cache.code_digest(*_CODE))
    about = {"model": model, "form": f"{quantization} on {trial.device.name}"}
    folder = cache.entry("trials", key, make, about)
    fault: str | None = json.loads((folder / "fault.json").read_bytes())
    return fault and f"{fault}. To try again: modelbay cache remove {key[:8]}"


def run_in_child(trial: steps.Trial, scratch: Path) -> str | None:
    """Describe what is wrong with the GPU's results. A transient fault, like no memory, is raised.

    The trial runs in a child, since a kernel that crashes ends its process or ruins its GPU
    context.
    """
    (scratch / "trial").write_bytes(pickle.dumps(trial))
    try:
        with Child(steps.__name__) as child:
            fault: str | None = child.call(str(scratch), timeout=_TIMEOUT_SECONDS)
            return fault
    except ChildError as error:
        from_outside = error.reason in ("time", "memory") or "SIGKILL" in str(error)
        if error.step == steps.ON_GPU and not from_outside:
            return f"its kernels crashed ({error})"
        raise ModelbayError(
            f"{trial.device.name} could not be compared with the CPU: {error}. Try again, or use "
            "--device cpu."
        ) from error
