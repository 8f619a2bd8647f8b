"""Separates a quantization's bugs from its rounding error.

The quantized model is compared with a float32 run on the same weights, dequantized.
"""

import collections
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from modelbay import cache
from modelbay.pipeline.prepare import Prepared, prepare
from modelbay.pipeline.weights.calibrate import Calibrator, calibration_text
from modelbay.pipeline.weights.pack import decoded_weights
from modelbay.quantization.schemes import SCHEMES
from modelbay.testing.check.tensors import in_any_layer
from modelbay.testing.results import within
from modelbay.testing.running import row_errors, running

_NAMED = 3
_SIGNS_ONLY = 0.7
"""A little above the relative error of weights that keep only their signs."""


class QuantizedRun:
    """Runs a model both quantized and in float32 on the dequantized weights."""

    def __init__(
        self,
        exact: Prepared,
        quantization: str,
        ids: Sequence[int],
        *,
        threads: int = 1,
        dataset: str | os.PathLike[str] | None = None,
    ) -> None:
        """`exact` is the model in q0f32."""
        self._exact, self._ids, self._threads = exact, ids, threads
        model = prepare(exact.source, quantization, "cpu", threads, dataset=dataset)
        source, self.scheme, manifest = model.source, model.scheme, exact.library.manifest
        text = calibration_text(source, self.scheme, dataset)
        calibrator = Calibrator.for_text(source, self.scheme, text, threads) if text else None
        self._decoded = decoded_weights(source, self.scheme, manifest, threads, calibrator)
        self._formats = {part.format for w in model.library.manifest.weights for part in w.ranges}
        self.logits = self._run(model)
        self._decoded_logits = self._run(attrs.evolve(exact, weights=self._decoded))
        self._spans: dict[str, list[slice]] = collections.defaultdict(list)
        """Where each kind of matrix lies in a file of float32 weights, counted in values."""
        matrices = {parameter.names[0] for parameter in manifest.parameters if parameter.role}
        for weight, start in zip(manifest.weights, manifest.weight_offsets, strict=True):
            if weight.parameter in matrices:
                span = slice(start // 4, (start + weight.nbytes) // 4)
                self._spans[in_any_layer(weight.parameter)].append(span)

    def check_kernels(self) -> str:
        """Check that the two runs differ only by the rounding of activations and the KV cache."""
        growth = np.clip(self._exact.source.config.layers / 2, 1, 6) ** 0.5
        in_int8 = any(format.integer_products for format in self._formats)
        return within(
            _median_error(self.logits, self._decoded_logits),
            "The logits differ from those of a float32 run on the same rounded weights, so the "
            "weights' rounding is not the cause. If some activations are far larger than their "
            "neighbours, give the matrices that read them 16 bits in quantization_map; otherwise "
            "this is a fault of modelbay's kernels, so please report it.",
            limit=round((0.04 if in_int8 else 0.002) * growth, 3),
        )

    def check_weights(self) -> None:
        """Check that no matrix moved much further than round-to-nearest would move it.

        The limits assume random weights.
        """
        exact, decoded = (np.memmap(f, "f4", "r") for f in (self._exact.weights, self._decoded))
        limit = max(0.1 if f.is_float8 else max(4 / 2**f.bits, 0.005) for f in self._formats)
        if self.scheme.name not in SCHEMES:  # A plugin's rounding may use few of its codes.
            limit = _SIGNS_ONLY
        for name, spans in self._spans.items():
            before, after = (np.concatenate([file[s] for s in spans]) for file in (exact, decoded))
            within(
                float(row_errors(after[None], before[None])[0]),
                f"The rounded values of {name} are far from the original ones. Check the "
                "quantization's rounding: code times scale must give the weight.",
                limit=limit,
            )

    def costs(self) -> dict[str, float]:
        """The logits' relative error when only one kind of matrix is rounded; largest first."""
        exact, decoded = (np.memmap(f, "f4", "r") for f in (self._exact.weights, self._decoded))
        with cache.writing(), tempfile.TemporaryDirectory(dir=cache.home()) as scratch:
            file = shutil.copyfile(self._exact.weights, Path(scratch, "weights.bin"))
            mixed, model = np.memmap(file, "f4", "r+"), attrs.evolve(self._exact, weights=file)
            costs = {}
            # The runner maps the file, so it sees each change.
            with running(model, len(self._ids), threads=self._threads) as run:
                expected = run.outputs(self._ids)
                for name, spans in self._spans.items():
                    for span in spans:
                        mixed[span] = decoded[span]
                    costs[name] = _median_error(run.outputs(self._ids), expected)
                    for span in spans:
                        mixed[span] = exact[span]
        return dict(sorted(costs.items(), key=lambda item: -item[1]))

    def _run(self, model: Prepared) -> np.ndarray:
        count = len(self._ids)
        with running(model, count, threads=self._threads) as run:
            return run.outputs(self._ids, range(max(count - 8, 1), count))


def describe_costs(costs: dict[str, float]) -> str:
    worst = [f"{name.removesuffix('.weight')} ({cost:.2g})" for name, cost in costs.items() if cost]
    return f"rounding costs most in {', '.join(worst[:_NAMED])}" if worst else "nothing is rounded"


def _median_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The median error of the rows. A small change may route a few tokens to other experts, which
    would dominate a mean."""
    errors = row_errors(ours, theirs)
    return float(np.median(errors)) if np.isfinite(errors).all() else np.inf
