"""Packs a model's tensors into the weights file that a library reads, a few megabytes at a time."""

import functools
import itertools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from modelbay import cache, progress
from modelbay.checkpoint.tensors import MixedCoding, StoredTensor
from modelbay.errors import ModelbayError
from modelbay.manifest import Manifest, Weight
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pieces import Piece, write_pieces
from modelbay.pipeline.weights.tensors import (
    READ_VALUES,
    CalibrationSource,
    decoded,
    is_stored_in,
    rounded_tensors,
)
from modelbay.quantization import records
from modelbay.quantization.formats import FLOAT32, Format, Quantized
from modelbay.quantization.panels import Packing, Section, locate_rows, padded_places
from modelbay.quantization.schemes import Scheme

_CORE = Path(__file__).parents[2]
_PACKING_CODE = ("checkpoint", "manifest", "quantization", "pipeline/weights")
"""The code that packed weights depend on. Its digest is part of the cache key."""


def pack_weights(
    source: Source,
    scheme: Scheme,
    manifest: Manifest,
    threads: int,
    calibrator: CalibrationSource | None = None,
) -> Path:
    """The file of a whole model's weights, from the cache or newly packed."""
    return _packed(source, scheme, manifest, threads, calibrator, decode=False)


def decoded_weights(
    source: Source,
    scheme: Scheme,
    float_manifest: Manifest,
    threads: int,
    calibrator: CalibrationSource | None = None,
) -> Path:
    """The weights for the model's `q0f32` library, with the values that `scheme` gives them."""
    return _packed(source, scheme, float_manifest, threads, calibrator, decode=True)


def has_head(weights: Path) -> bool:
    """Whether the packed weights include the LM head, which an embedding model may lack."""
    return bool(json.loads(weights.with_name("head.json").read_bytes()))


def _packed(
    source: Source,
    scheme: Scheme,
    manifest: Manifest,
    threads: int,
    calibrator: CalibrationSource | None,
    decode: bool,
) -> Path:
    key = cache.key_of(
        source.weights_stamp(),
        source.is_bare,
        getattr(scheme.rounding, "__name__", scheme.rounding),  # A function's repr is its address.
        calibrator and calibrator.key,
        decode and scheme.layout,
        manifest.parameters,
        manifest.weights,
        cache.code_digest(*(_CORE / part for part in _PACKING_CODE)),
    )

    def make(out: Path) -> None:
        if manifest.weight_bytes > (free := shutil.disk_usage(out).free):
            raise ModelbayError(
                f"The converted weights take {progress.in_bytes(manifest.weight_bytes)}, but "
                f"{cache.home()} has {progress.in_bytes(free)} free. Make room there, or set "
                "MODELBAY_HOME to a folder on another disk."
            )
        if source.remote:
            source.remote.repair_weights(source.folder)
        with (out / "weights.bin").open("wb") as file:
            file.truncate(manifest.weight_offsets[-1] + manifest.weights[-1].nbytes)
        parameters = {parameter.names[0]: parameter for parameter in manifest.parameters}
        with rounded_tensors(source, scheme, manifest.parameters, calibrator, out) as tensors:
            (out / "head.json").write_text(json.dumps(len(tensors) == len(parameters)))
            pieces: list[Piece] = []
            for weight, start in zip(manifest.weights, manifest.weight_offsets, strict=True):
                if tensor := tensors.get(weight.parameter):
                    formats = scheme.layout.formats_of(parameters[weight.parameter])
                    if decode:
                        tensor, formats = decoded(tensor, formats), [FLOAT32]
                    pieces += _pieces(weight, tensor, formats, start)
            stored = is_stored_in(source, scheme)
            title = "Packing the weights" if stored else f"Converting to {scheme.name}"
            write_pieces({out / "weights.bin": pieces}, title, manifest.weight_bytes, threads)

    about = {"model": source.name, "form": scheme.name + (" as float32" if decode else "")}
    return cache.entry("weights", key, make, about) / "weights.bin"


def _pieces(
    weight: Weight, tensor: StoredTensor, formats: Sequence[Format], start: int
) -> Iterator[Piece]:
    def bias() -> np.ndarray:
        values, padded = tensor.whole().reshape(-1), np.zeros(weight.shape, np.float32)
        padded[padded_places(len(values), weight.gated, weight.stack)] = values
        return padded

    def order() -> np.ndarray:
        assert tensor.coding is not None
        return np.asarray(tensor.coding.order, np.int32)

    if weight.layout == "panels":
        yield from matrix_pieces(Packing.of(weight), tensor, formats, start)
    else:
        make = {"plain": tensor.whole, "bias": bias, "order": order}[weight.layout]
        yield lambda: [(start, make())]


def matrix_pieces(
    packing: Packing, tensor: StoredTensor, formats: Sequence[Format], start: int = 0
) -> Iterator[Piece]:
    """The pieces that pack a matrix into zeroed memory, from the byte `start` on.

    `formats` has one format for each part of the tensor.
    """
    mixed = tensor.coding if isinstance(tensor.coding, MixedCoding) else None
    sizes, parts = (mixed.sizes, mixed.parts) if mixed else (tensor.shape[:1], [tensor])

    def make(section: Section, panels: range) -> list[tuple[int, np.ndarray]]:
        rows = packing.rows_in(section, panels).reshape(-1)
        places = np.flatnonzero(rows >= 0)
        places = places[rows[places].argsort()]
        numbers, in_part = locate_rows(sizes, rows[places])
        blocks, exponents = [], []
        for number in np.unique(numbers):
            own, read = numbers == number, functools.partial(parts[number].read_in, formats[number])
            values = _read_rows(read, in_part[own])
            blocks.append(records.pack(values, places[own], len(panels)))
            exponents += _exponents(packing, rows[places[own]], values)
        at = section.start + panels.start * section.panel_words
        arrays = [(at, functools.reduce(np.bitwise_or, blocks)), *exponents]
        return [(start + 4 * word, array) for word, array in arrays]

    step = math.ceil(READ_VALUES / (records.PANEL * packing.inputs))
    for section in packing.sections:
        panels = range(packing.stack * section.panels)
        for first in panels[::step]:
            yield functools.partial(make, section, panels[first : first + step])


def _read_rows(read: Callable[[int, int], Quantized], rows: np.ndarray) -> Quantized:
    """Read the ascending `rows`, with one call for each run of consecutive ones."""
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1), len(rows)]
    runs = ((int(rows[a]), int(rows[b - 1]) + 1) for a, b in itertools.pairwise(edges))
    return Quantized.joined([read(*run) for run in runs])


def _exponents(
    packing: Packing, rows: np.ndarray, values: Quantized
) -> list[tuple[int, np.ndarray]]:
    """The rows' nonzero exponents, each with its word offset.

    They are written one by one, since two sections may share a panel's exponents.
    """
    if values.exponents is None:
        return []
    places = packing.exponents_start + packing.padded_places(rows)
    exponents = values.exponents.astype(np.int32)
    return [(int(places[n]), exponents[n : n + 1]) for n in np.flatnonzero(exponents)]
