"""A model's tensors to the file that a library reads, a few megabytes at a time."""

import functools
import itertools
import json
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import attrs
import numpy as np

from modelbay import cache, progress
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import ModelbayError
from modelbay.manifest import Manifest, Weight
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pieces import Piece, write_pieces
from modelbay.pipeline.weights.tensors import (
    READ_VALUES,
    is_bare_decoder,
    is_stored_in,
    quantized_tensors,
)
from modelbay.quantization import panels
from modelbay.quantization.calibrated import Calibration
from modelbay.quantization.formats import Format, Quantized
from modelbay.quantization.schemes import Scheme

_CORE = Path(__file__).parents[2]
_SHAPES_WEIGHTS = ("checkpoint", "quantization", "pipeline/weights")


class Calibrator(Protocol):
    @property
    def key(self) -> str: ...

    def measure(self, scratch: Path) -> Mapping[str, Calibration]: ...


def pack_weights(
    source: Source,
    scheme: Scheme,
    manifest: Manifest,
    threads: int,
    calibrator: Calibrator | None = None,
) -> Path:
    """The file of a whole model's weights, from the cache."""
    key = cache.key_of(
        source.weights_stamp(),
        is_bare_decoder(source),
        getattr(scheme.rounding, "__name__", scheme.rounding),  # A function's repr is its address.
        calibrator and calibrator.key,
        manifest.parameters,
        manifest.weights,
        cache.code_digest(*(_CORE / part for part in _SHAPES_WEIGHTS)),
    )

    def make(out: Path) -> None:
        tensors = quantized_tensors(source, scheme, manifest.parameters, {})
        if manifest.weight_bytes > (free := shutil.disk_usage(out).free):
            raise ModelbayError(
                f"The converted weights take {progress.in_bytes(manifest.weight_bytes)}, but "
                f"{cache.home()} has {progress.in_bytes(free)} free. Make room there, or set "
                "MODELBAY_HOME to a folder on another disk."
            )
        has_head = len(tensors) == len(manifest.parameters)
        (out / "head.json").write_text(json.dumps(has_head))
        with (out / "weights.bin").open("wb") as file:
            file.truncate(manifest.weight_offsets[-1] + manifest.weights[-1].nbytes)
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            if calibrator:
                calibrations = calibrator.measure(Path(scratch))
                tensors = quantized_tensors(source, scheme, manifest.parameters, calibrations)
            pieces = [
                piece
                for weight, start in zip(manifest.weights, manifest.weight_offsets, strict=True)
                if weight.parameter in tensors
                for piece in _pieces(weight, tensors[weight.parameter], start)
            ]
            stored = is_stored_in(source, scheme)
            title = "Packing the weights" if stored else f"Converting to {scheme.name}"
            write_pieces({out / "weights.bin": pieces}, title, manifest.weight_bytes, threads)

    about = {"model": source.name, "form": scheme.name}
    return cache.entry("weights", key, make, about) / "weights.bin"


def has_head(weights: Path) -> bool:
    return bool(json.loads(weights.with_name("head.json").read_bytes()))


def _pieces(weight: Weight, tensor: StoredTensor, start: int) -> Iterator[Piece]:
    if weight.layout == "plain":
        yield lambda: [(start, tensor.whole())]
        return
    if weight.layout == "order":
        assert tensor.coding is not None
        yield lambda order=tensor.coding.order: [(start, np.asarray(order, np.int32))]  # type: ignore[misc]
        return
    ranges = list(panels.panel_rows(tensor.shape[0], weight.gated, weight.stack))
    if weight.layout == "bias":
        yield lambda: [(start, _gather(tensor, ranges))]  # type: ignore[list-item]
        return

    def make(first: int) -> list[tuple[int, np.ndarray]]:
        rows = _gather(tensor, ranges[first : first + count])
        offset = start + first * (weight.nbytes // len(ranges))
        return [(offset, panels.pack(rows, Format(weight.layout)))]

    count = math.ceil(READ_VALUES / (panels.PANEL * tensor.shape[1]))
    yield from (functools.partial(make, first) for first in range(0, len(ranges), count))


def _gather(tensor: StoredTensor, ranges: Sequence[tuple[int, int]]) -> np.ndarray | Quantized:
    """Ranges of rows, each padded to a panel. Neighbouring ranges are read together."""
    places = np.concatenate(
        [n * panels.PANEL + np.arange(b - a) for n, (a, b) in enumerate(ranges)]
    )
    rows = np.concatenate([np.arange(*each) for each in ranges])
    places, rows = places[rows.argsort()], np.sort(rows)
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1), len(rows)]
    runs = [(int(rows[a]), int(rows[b - 1]) + 1) for a, b in itertools.pairwise(edges)]

    def spread(values: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(ranges) * panels.PANEL, *values.shape[1:]), values.dtype)
        padded[places] = values
        return padded

    if tensor.coding is None:
        return spread(np.concatenate([tensor.read(*run) for run in runs]))
    read = Quantized.joined([tensor.coding.read(*run) for run in runs])
    zeros = None if read.zeros is None else spread(read.zeros)
    return attrs.evolve(read, codes=spread(read.codes), scales=spread(read.scales), zeros=zeros)
