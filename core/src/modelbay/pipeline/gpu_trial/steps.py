"""Runs the same steps on the CPU and a GPU and compares the logits, in a child process."""

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from modelbay.errors import ModelbayError
from modelbay.manifest import JOIN_SHARDS, LOGITS, SUM_SHARDS, Manifest
from modelbay.manifest.inputs import Factor
from modelbay.manifest.low_rank import LINE
from modelbay.pipeline.library.compile import Library
from modelbay.pipeline.weights.random import write_random_weights
from modelbay.quantization.layout import Layout
from modelbay.quantization.low_rank import as_lines
from modelbay.runtime import ffi
from modelbay.runtime.device import Device
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Draw, Step, StepResult
from modelbay.runtime.threads import ThreadPool
from modelbay.system import parent
from modelbay.target import Gpu, usable_cores

ON_GPU = "gpu"
"""The name of the child's step in which a crash is blamed on the GPU's kernels."""
_STEPS = {
    "reading prompts": [(66, 7, 1)],
    "decoding": [(1, 1, 1), (1, 1, 1), (1, 1, 1), (9, 0, 1), (1, 0, 0), (0, 1, 0)],
}
"""How many tokens each sequence gets in each step. The first crosses a page of the KV cache. A GPU
has other kernels for many rows, for a few and for one, and may capture a step that recurs."""


@attrs.frozen
class Trial:
    """A GPU, and the same model compiled for it (`library`) and for the CPU."""

    device: Device
    library: Library
    on_cpu: Library
    vocab_size: int
    layout: Layout


def compare(trial: Trial, scratch: Path, begin: Callable[[str], object]) -> str | None:
    """Describe what is wrong with the GPU's results; `None` if they match the CPU's."""
    manifest, weights = _shortened(trial, trial.library), scratch / "weights.bin"
    _write_weights(manifest, weights)
    expected = _logits(trial, trial.on_cpu, weights, None)
    if not all(np.isfinite(rows).all() for rows in expected.values()):
        raise ModelbayError(
            f"{trial.device.name} could not be compared with the CPU: with random weights "
            "this model gives NaN or infinity there. Use --device cpu."
        )
    begin(ON_GPU)
    try:
        got = _logits(trial, trial.library, weights, trial.device)
    except _WrongTokenError:
        return "it does not choose the likeliest token"
    except RuntimeError as error:
        if "out of memory" in (cause := ffi.cause_of(error)).lower().replace("_", " "):
            raise ModelbayError(
                f"{trial.device.name} is out of memory. Close other programs that use it."
            ) from error
        return f"its kernels crashed ({cause})"
    routed = any(weight.chosen < weight.stack for weight in manifest.weights)
    for phase, rows in expected.items():
        with np.errstate(all="ignore"):
            errors = np.linalg.norm(got[phase] - rows, axis=1) / np.linalg.norm(rows, axis=1)
        if not np.isfinite(errors).all():
            return f"in {phase} it gives NaN or infinity"
        # Rounding routes some tokens to other experts, so with experts only a quartile must match.
        gap, limit = np.quantile(errors, 0.25 if routed else 1), _tolerance(trial)
        if gap > limit:
            return f"in {phase} its logits differ from the CPU's by {gap:.1%} (limit {limit:.1%})"
    return None


def _shortened(trial: Trial, library: Library) -> Manifest:
    """The library's manifest cut down to the blocks to try, the same on both devices.

    On a CPU, the block that drops unneeded rows is a kind of its own.
    """
    blocks = one_block_of_each_kind(trial.library.manifest)
    blocks |= one_block_of_each_kind(trial.on_cpu.manifest)
    return library.manifest.keeping(sorted(blocks), embed=True, entry_points=True)


def one_block_of_each_kind(manifest: Manifest) -> set[int]:
    """The first block of each compiled function, and the blocks that write their state."""
    kinds: dict[object, int] = {}
    writers: dict[int, int] = {}
    for number, call in enumerate(manifest.blocks):
        kinds.setdefault((call.function, *call.outputs), number)
        writers |= {state: number for state in call.states if state not in writers}
    needed = {writers[state] for n in kinds.values() for state in manifest.blocks[n].states}
    return {*kinds.values(), *needed}


class _WrongTokenError(Exception):
    pass


def _logits(
    trial: Trial, library: Library, weights: Path, device: Device | None
) -> dict[str, np.ndarray]:
    lengths = np.sum([counts for steps in _STEPS.values() for counts in steps], axis=0)
    random = np.random.default_rng(0)
    ids = [random.integers(0, trial.vocab_size, length).tolist() for length in lengths]
    manifest, done = _shortened(trial, library), [0] * len(ids)
    reservation = Reservation(manifest, len(ids), int(max(lengths)))
    factors = [(each, _random_factor(each)) for each in manifest.factors]
    runner = LocalRunner(
        manifest, library.folder, weights, trial.vocab_size, reservation.capacity, device, factors
    )

    def finished(step: Step) -> StepResult:
        for error in (result := runner.submit(step).result()).errors.values():
            raise RuntimeError(str(error))
        return result

    def run(counts: tuple[int, ...]) -> np.ndarray:
        chunks = []
        for number, count in enumerate(counts):
            if count:
                start = 0 if manifest.whole_sequences else done[number]
                own = ids[number][:count] if manifest.whole_sequences else ids[number]
                chunk = reservation.chunk(number, own, start, start + count)
                chunks.append(attrs.evolve(chunk, adapter=number))
                done[number] += count
        rows = range(sum(counts))
        if LOGITS not in manifest.entry_points:
            name = next(iter(manifest.entry_points))
            return finished(Step(chunks, outputs={name: rows})).outputs[name]
        draws = {rows[-1]: Draw()}
        result = finished(Step(chunks, logits=rows, draws=draws))
        last = result.logits[-1]
        # The head may round differently for one row than for many, so a close second will do.
        likeliest = np.flatnonzero(last >= last.max() - _tolerance(trial) * 10 * last.std())
        if np.isfinite(last).all() and result.tokens[0] not in likeliest:
            raise _WrongTokenError
        return result.logits

    with contextlib.closing(ThreadPool(usable_cores())) as pool, pool.attached():
        return {phase: np.concatenate([run(c) for c in steps]) for phase, steps in _STEPS.items()}


def _tolerance(trial: Trial) -> float:
    """The largest relative error allowed in a row of logits.

    The CPU may round activations to 8 bits, and a GPU to 16 or 8.
    """
    layout, manifest = trial.layout, trial.library.manifest
    if layout.float8_arithmetic:
        return 0.25
    if any(part.format.has_codes for weight in manifest.weights for part in weight.ranges):
        kinds = len({call.function for call in manifest.blocks})
        return min(0.05 * kinds**0.5, 0.1)
    return 0.001 if layout.cache_dtype == layout.cache_on(cpu=False) == "float32" else 0.02


def _write_weights(manifest: Manifest, file: Path) -> None:
    """Write random weights. Gains and biases differ widely, to expose a kernel's mix-ups."""
    write_random_weights(manifest, file)
    memory, random = np.memmap(file, np.uint8, "r+"), np.random.default_rng(0)
    for weight, offset in zip(manifest.weights, manifest.weight_offsets, strict=True):
        if weight.layout in ("plain", "bias"):
            least, most = (0.2, 1.2) if weight.layout == "plain" else (-0.5, 0.5)
            array = np.ndarray(weight.shape, weight.dtype, memory, offset)
            array[...] = random.uniform(least, most, weight.shape)


def _random_factor(factor: Factor) -> np.ndarray:
    """A random LoRA factor, scaled so that its term is about half as large as its input."""
    sizes, random = factor.sizes, np.random.default_rng(factor.words)
    spread = 0.5 / sizes.rank**0.5 if factor.is_up else 1 / factor.width**0.5
    return as_lines(random.normal(0, spread, factor.words // sizes.line_words * LINE), sizes)


def _stub_collectives() -> None:
    """Register collectives under which a shard runs alone: the other shards contribute zeros."""
    import tvm_ffi  # After `ffi`, which loads it without torch.

    def alone(own: ffi.Tensor, result: ffi.Tensor) -> None:
        with ffi.writing(result) as array:
            array[...] = 0
            array[:, : own.shape[1]] = ffi.read(own)

    for name in (SUM_SHARDS, JOIN_SHARDS):
        tvm_ffi.register_global_func(name, alone, override=True)


def _run_trial(scratch: str) -> str | None:
    trial = pickle.loads(Path(scratch, "trial").read_bytes())
    assert isinstance(trial.device.target, Gpu)
    ffi.load_backend(trial.device.target.kind)
    _stub_collectives()
    return compare(trial, Path(scratch), parent.begin)


if __name__ == "__main__":
    parent.serve(_run_trial)
