"""Runs the uncalibrated model over a text, and records what goes into each of its matrices."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np
from threadpoolctl import threadpool_limits

from modelbay import cache, progress
from modelbay.checkpoint.files import decode_text
from modelbay.errors import RequestError
from modelbay.manifest import LOGITS, Weight
from modelbay.paths import user_path
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.source import Source
from modelbay.pipeline.tokenizer import tokenizer_of
from modelbay.pipeline.weights.pack import pack_weights
from modelbay.pipeline.weights.tensors import is_stored_in
from modelbay.quantization.calibrated import Calibration, block_shape, in_blocks, takes_calibration
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import read_activations
from modelbay.quantization.schemes import Scheme
from modelbay.runtime.ffi import Tensor
from modelbay.runtime.reservation import Reservation
from modelbay.runtime.runner import LocalRunner
from modelbay.runtime.step import Step
from modelbay.runtime.threads import ThreadPool
from modelbay.target import choose_isa

WINDOW = 512
MAX_WINDOWS = 64
MIN_TOKENS = 512
_SINKS = 4
"""How many of a window's first tokens to skip: attention sinks' huge activations would dominate."""
_DEFAULT_TEXT = Path(__file__).with_name("calibration.txt")


def calibration_text(
    source: Source, scheme: Scheme, dataset: str | os.PathLike[str] | None
) -> str | None:
    """The text to calibrate on; `None` if there is nothing to calibrate."""
    if scheme.calibrated and not is_stored_in(source, scheme):
        return _read_dataset(dataset)
    if dataset is not None:
        raise RequestError(
            f"{source.name} in {scheme.name} uses no dataset. Convert the original checkpoint "
            "with the quantization q4_mixed_calibrated."
        )
    return None


def _read_dataset(dataset: str | os.PathLike[str] | None) -> str:
    """Read a text file, or JSON lines that each have a `text`."""
    path = user_path(dataset or _DEFAULT_TEXT)
    try:
        text = decode_text(path.read_bytes(), path)
    except OSError as error:
        raise RequestError(f"Cannot read the dataset {path}: {error.strerror}.") from error
    if path.suffix.lower() != ".jsonl":
        return text
    texts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            texts += [json.loads(line)["text"] + "\n\n"] if line.strip() else []
        except (ValueError, KeyError, TypeError) as error:
            raise RequestError(
                f'Line {number} of {path} is no JSON object with a "text".'
            ) from error
    return "".join(texts)


@attrs.frozen
class Calibrator:
    """Measures the second moments of each matrix's inputs, over windows of tokens."""

    source: Source
    scheme: Scheme
    windows: list[list[int]]
    threads: int

    @classmethod
    def for_text(cls, source: Source, scheme: Scheme, text: str, threads: int) -> "Calibrator":
        tokenizer, config = tokenizer_of(source, None), source.config
        ids = [i for i in tokenizer.encode(text, add_special_tokens=False) if i < config.vocab_size]
        if len(ids) < MIN_TOKENS:
            raise RequestError(
                f"The dataset has {len(ids)} tokens, but calibration needs {MIN_TOKENS} or more."
            )
        opening = tokenizer.encode("")[:2]
        size = min(WINDOW, config.context_length) - len(opening)
        windows = [opening + ids[at : at + size] for at in range(0, len(ids), size)]
        return cls(source, scheme, windows[:: -(-len(windows) // MAX_WINDOWS)], threads)

    @property
    def key(self) -> str:
        return cache.key_of(self.windows, cache.code_digest(Path(__file__)))

    def measure(self, scratch: Path) -> dict[str, Calibration]:
        """A calibration for each matrix of under 8 bits. Large arrays are mapped from `scratch`."""
        name = self.scheme.name.removesuffix("_calibrated")
        plain = attrs.evolve(self.scheme, name=name, calibrated=False)
        library = compile_library(self.source, plain, choose_isa())
        manifest = library.manifest
        weights = pack_weights(self.source, plain, manifest, self.threads)
        matrices = {
            w.parameter: w
            for w in manifest.weights
            if any(map(takes_calibration, Packing.of(w).formats))
        }
        moments = _empty_moments(matrices, scratch)
        reservation, vocab_size = Reservation(manifest, 1, WINDOW), self.source.config.vocab_size
        runner = LocalRunner(manifest, library.folder, weights, vocab_size, reservation.capacity)

        def record(kernel: str, arguments: Sequence[Tensor], before: bool) -> None:
            tensors = (each for each in arguments if before and hasattr(each, "data_ptr"))
            for name in map(runner.parameter_of, tensors):
                if name in moments and (words := matrices[name].input_words) is not None:
                    if (x := np.from_dlpack(arguments[0])).ndim == 1:  # Ids, for a tied head.
                        continue
                    x = (
                        read_activations(x, words)
                        if words
                        else x.reshape(-1, matrices[name].inputs)
                    )
                    blocks = in_blocks(x[_SINKS:])
                    moments[name] += blocks @ blocks.mT

        runner.watch(record)
        with (
            contextlib.closing(ThreadPool(self.threads)) as pool,
            pool.attached(),
            threadpool_limits(1),  # BLAS's own threads would only fight with ours.
            progress.bar("Calibrating", len(self.windows)) as bar,
        ):
            for window in self.windows:
                wanted = {LOGITS: range(len(window))} if LOGITS in manifest.entry_points else {}
                runner.run(Step([reservation.chunk(0, window, 0, len(window))], outputs=wanted))
                bar.update()
        calibrations = {}
        for name, sums in moments.items():
            calibration = Calibration.from_moments(np.nan_to_num(sums), sum(map(len, self.windows)))
            sums[:] = calibration.feedback
            calibrations[name] = attrs.evolve(calibration, feedback=np.asarray(sums))
        return calibrations


def _empty_moments(matrices: Mapping[str, Weight], scratch: Path) -> dict[str, np.ndarray]:
    """Zeroed accumulators for each matrix, mapped from one file.

    A matrix whose input is never recorded keeps zeros, and is rounded by the scale search alone.
    """
    shapes = {name: block_shape(weight.inputs) for name, weight in matrices.items()}
    sizes = [count * size * size for count, size in shapes.values()]
    with (scratch / "moments").open("wb") as file:  # On a full disk, a sparse file means SIGBUS.
        for size in [*sizes, 1]:
            file.write(bytes(4 * size))
    memory = np.memmap(scratch / "moments", np.float32, "r+")
    parts = np.split(memory, np.cumsum(sizes))
    return {
        name: part.reshape(count, size, size)
        for (name, (count, size)), part in zip(shapes.items(), parts, strict=False)
    }
