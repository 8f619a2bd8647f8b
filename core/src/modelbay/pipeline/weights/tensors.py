"""The tensor of each parameter, in the format that a quantization gives it. Reading is lazy."""

import contextlib
import functools
import math
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from modelbay.checkpoint.mapping import apply_rules, match_parameters
from modelbay.checkpoint.rows import joined_rows, split_rows
from modelbay.checkpoint.tensors import Coding, MixedCoding, StoredTensor
from modelbay.checkpoint.tied import check_copies
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.plugin import Role
from modelbay.quantization.calibrated import Calibration, takes_calibration
from modelbay.quantization.exponents import round_in_range, scales_in_range
from modelbay.quantization.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    Format,
    Quantized,
    RowRange,
)
from modelbay.quantization.rounding import Rounding, float8_scale, round_float8
from modelbay.quantization.schemes import Scheme

READ_VALUES = 1 << 22
"""About how many weights are in memory at once, for each thread."""
_ROUND_VALUES = 1 << 17  # Rounding makes several passes, which should stay in the CPU's cache.
_FLOATS = {"F16": FLOAT16, "BF16": BFLOAT16}
_LARGEST = 1e38  # Rounding may make a weight somewhat larger, and float32 must still hold it.


class CalibrationSource(Protocol):
    """What packing needs of `Calibrator`, whose module imports this one."""

    @property
    def key(self) -> str: ...

    def measure(self, scratch: Path) -> Mapping[str, Calibration]: ...


def parameter_tensors(
    source: Source, scheme: Scheme, parameters: Sequence[ParameterInfo]
) -> dict[str, StoredTensor]:
    """The unrounded tensor of each parameter, by its first name.

    A quantized tensor keeps its codes only if `scheme` is the one that it is stored in.
    """
    optional = _head_parameters(parameters) if source.is_bare else []
    tensors = source.tensors()
    try:
        tensors = match_parameters(tensors, source.rules(), parameters, optional)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{source.folder.mismatch_advice(source.family)}") from error
    keep = is_stored_in(source, scheme)
    for parameter in parameters:
        tensor = tensors.get(name := parameter.names[0])
        if tensor is not None and tensor.coding is not None:
            ordered = tensor.coding.order is not None
            looked_up = ordered and parameter.role == Role.EMBEDDING.value
            if not keep or parameter.role is None or looked_up or (ordered and source.in_order):
                tensors[name] = attrs.evolve(tensor, coding=None)
    return tensors


def is_stored_in(source: Source, scheme: Scheme) -> bool:
    """Whether the checkpoint's weights are already in this scheme."""
    stored = source.folder.stored_scheme()
    return stored is not None and stored.name == scheme.name


def as_stored(source: Source, scheme: Scheme, parameters: Sequence[ParameterInfo]) -> Scheme:
    """The scheme with the formats that quantized weights turn out to have."""
    if not is_stored_in(source, scheme):
        return scheme
    tensors = parameter_tensors(source, scheme, parameters)
    exceptions, mixed, reordered = dict(scheme.layout.exceptions), {}, []
    for parameter in parameters:
        tensor, usual = tensors.get(name := parameter.names[0]), scheme.layout.format_of(parameter)
        if tensor is None or (tensor.coding is None and usual == FLOAT32):
            continue
        if isinstance(tensor.coding, MixedCoding):
            formats = map(_stored_format, tensor.coding.parts)
            mixed[name] = tuple(map(RowRange, tensor.coding.sizes, formats))
        elif _stored_format(tensor) != usual:
            exceptions[name] = _stored_format(tensor)
        if tensor.coding and tensor.coding.order is not None:
            reordered.append(name)
    layout = attrs.evolve(
        scheme.layout, exceptions=exceptions, mixed=mixed, reordered=tuple(reordered)
    )
    return attrs.evolve(scheme, layout=layout)


def _stored_format(tensor: StoredTensor) -> Format:
    if isinstance(tensor.coding, Coding):
        return tensor.coding.format
    return _FLOATS.get(tensor.dtype, FLOAT32)


def as_found(source: Source, scheme: Scheme) -> Scheme:
    """The result of `as_stored` if the weights are here already, or else `scheme`."""
    if not is_stored_in(source, scheme) or not source.folder.weights_are_here():
        return scheme
    return as_stored(source, scheme, list_parameters(source))


@contextlib.contextmanager
def rounded_tensors(
    source: Source,
    scheme: Scheme,
    parameters: Sequence[ParameterInfo],
    calibrator: CalibrationSource | None,
    folder: Path,
) -> Iterator[dict[str, StoredTensor]]:
    """Calibrate, and yield `quantized_tensors`. Scratch files stay in `folder` until the end."""
    tensors = quantized_tensors(source, scheme, parameters, {})  # Fail before calibrating.
    if any(len(parameter.names) > 1 for parameter in parameters):
        check_copies(apply_rules(source.tensors(), source.rules()), parameters)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if calibrator:
            calibrations = calibrator.measure(Path(scratch))
            tensors = quantized_tensors(source, scheme, parameters, calibrations)
        yield tensors


def quantized_tensors(
    source: Source,
    scheme: Scheme,
    parameters: Sequence[ParameterInfo],
    calibrations: Mapping[str, Calibration],
) -> dict[str, StoredTensor]:
    """Each parameter's tensor, which is quantized as it is read. Reads refuse NaN and infinity.

    Tensors with codes or with several formats have a `coding`.
    """
    tensors = parameter_tensors(source, scheme, parameters)
    for parameter in parameters:
        if (name := parameter.names[0]) in tensors:
            ranges, calibration = scheme.layout.ranges_of(parameter), calibrations.get(name)
            tensors[name] = in_formats(tensors[name], ranges, scheme.rounding, calibration)
    return tensors


def in_formats(
    tensor: StoredTensor,
    ranges: Sequence[RowRange],
    rounding: Rounding,
    calibration: Calibration | None = None,
) -> StoredTensor:
    """The tensor quantized to each range's format. Existing codes are kept, and must match."""
    sizes, parts = [each.rows for each in ranges], [tensor]
    if isinstance(tensor.coding, MixedCoding):
        parts = list(tensor.coding.parts)
    elif len(ranges) > 1:
        parts = split_rows(tensor, sizes)
    for number, format in enumerate(each.format for each in ranges):
        parts[number] = part = _checked(parts[number], format)
        if format.has_codes and part.coding is None:
            coding = _coding(part, format, rounding, calibration)
            parts[number] = attrs.evolve(part, coding=coding)
    return parts[0] if len(parts) == 1 else joined_rows(tensor.name, sizes, parts)


def decoded(tensor: StoredTensor, formats: Sequence[Format]) -> StoredTensor:
    """The result of `in_formats`, as the float32 values that the kernels multiply by."""
    if isinstance(coding := tensor.coding, MixedCoding):
        parts = [decoded(part, [f]) for part, f in zip(coding.parts, formats, strict=True)]
        return attrs.evolve(joined_rows(tensor.name, coding.sizes, parts), coding=None)

    def read(start: int, stop: int) -> np.ndarray:
        rows = tensor.read_in(format := formats[0], start, stop)
        if format.scales == "float16":  # Imported scales may be wider.
            wide = (item for item in rows.arrays().items() if item[1].dtype == np.float32)
            narrowed: dict[str, Any] = {name: array.astype(np.float16) for name, array in wide}
            rows = attrs.evolve(rows, **narrowed)
        order = coding.order if coding else None
        return rows.values() if order is None else rows.values()[:, np.argsort(order)]

    return StoredTensor(tensor.name, tensor.shape, "F32", read)


def _head_parameters(parameters: Sequence[ParameterInfo]) -> list[str]:
    heads = {p.names[0].rpartition(".")[0] for p in parameters if p.role == Role.HEAD.value}
    return [p.names[0] for p in parameters if p.names[0].rpartition(".")[0] in heads]


def _coding(
    tensor: StoredTensor, format: Format, rounding: Rounding, calibration: Calibration | None
) -> Coding:
    """A coding that rounds the tensor's rows to `format` as they are read."""
    rows, columns = tensor.shape
    lock = threading.Lock()

    @functools.cache
    def scale() -> float:
        step = math.ceil(READ_VALUES / columns)
        parts = (tensor.read(at, min(at + step, rows)) for at in range(0, rows, step))
        return float8_scale(max(float(np.abs(part).max()) for part in parts), format)

    def round_rows(values: np.ndarray) -> Quantized:
        if format.is_float8:
            with lock:
                shared = scale()
            return round_float8(values, format, shared)
        if calibration is not None and takes_calibration(format):
            return calibration.quantize(values, format)
        step = math.ceil(_ROUND_VALUES / columns)
        parts = range(0, len(values), step)
        return Quantized.joined([rounding(values[at : at + step], format) for at in parts])

    def read(start: int, stop: int) -> Quantized:
        return round_in_range(tensor.read(start, stop), format, round_rows)

    return Coding(format, columns if format.is_float8 else format.group, read)


def _checked(tensor: StoredTensor, format: Format) -> StoredTensor:
    """The tensor with reads that refuse NaN, infinity and values too large to quantize."""

    def check(values: np.ndarray) -> None:
        largest = max(float(values.max()), -float(values.min()))
        if not math.isfinite(largest):
            raise CheckpointError(
                f"The tensor {tensor.name} holds NaN or infinity. The checkpoint is damaged: "
                "download it again."
            )
        if largest > _LARGEST and format != FLOAT32:
            raise CheckpointError(
                f"The tensor {tensor.name} holds {largest:g}, which is too large to quantize. "
                "Use the quantization q0f32."
            )

    def read(start: int, stop: int) -> np.ndarray:
        check(values := tensor.read(start, stop))
        return values

    def read_codes(start: int, stop: int) -> Quantized:
        rows = tensor.read_in(format, start, stop)
        for values in rows.arrays().values():
            if values.dtype.kind not in "iu":
                check(values.astype(np.float32, copy=False))
        return scales_in_range(rows)

    coding = tensor.coding if isinstance(tensor.coding, Coding) else None
    return attrs.evolve(tensor, read=read, coding=coding and attrs.evolve(coding, read=read_codes))
