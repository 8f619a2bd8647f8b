"""The tensor of each parameter, in the format that a quantization gives it. Reading is lazy."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from modelbay.checkpoint.mapping import match_parameters
from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.errors import CheckpointError
from modelbay.manifest import ParameterInfo
from modelbay.pipeline.library.compile import list_parameters
from modelbay.pipeline.source import Source
from modelbay.plugin import Role
from modelbay.quantization.calibrated import Calibration
from modelbay.quantization.formats import Format, Quantized
from modelbay.quantization.rounding import Rounding, float8_scale, round_float8
from modelbay.quantization.schemes import Scheme

READ_VALUES = 1 << 22
"""About how many weights are in memory at once, for each thread."""
_ROUND_VALUES = 1 << 17  # Rounding makes several passes, which should stay in the CPU's cache.
_FLOATS = {"F16": Format.FLOAT16, "BF16": Format.BFLOAT16}


def parameter_tensors(
    source: Source, scheme: Scheme, parameters: Sequence[ParameterInfo]
) -> dict[str, StoredTensor]:
    """As the folder has them, by each parameter's first name. Codes stay only under their name."""
    optional = _head_parameters(parameters) if is_bare_decoder(source) else []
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
    stored = source.folder.stored_scheme()
    return stored is not None and stored.name == scheme.name


def as_stored(source: Source, scheme: Scheme, parameters: Sequence[ParameterInfo]) -> Scheme:
    """The scheme with the formats that quantized weights turn out to have."""
    if not is_stored_in(source, scheme):
        return scheme
    tensors = parameter_tensors(source, scheme, parameters)
    exceptions, reordered = dict(scheme.layout.exceptions), []
    for parameter in parameters:
        tensor, usual = tensors.get(name := parameter.names[0]), scheme.layout.format_of(parameter)
        if tensor is None or (tensor.coding is None and usual is Format.FLOAT32):
            continue
        own = tensor.coding.format if tensor.coding else _FLOATS.get(tensor.dtype, Format.FLOAT32)
        if own is not usual:
            exceptions[name] = own
        if tensor.coding and tensor.coding.order is not None:
            reordered.append(name)
    layout = attrs.evolve(scheme.layout, exceptions=exceptions, reordered=tuple(reordered))
    return attrs.evolve(scheme, layout=layout)


def as_found(source: Source, scheme: Scheme) -> Scheme:
    """`as_stored`, if the weights are here already."""
    if not is_stored_in(source, scheme) or not source.folder.weights_are_here():
        return scheme
    return as_stored(source, scheme, list_parameters(source))


def quantized_tensors(
    source: Source,
    scheme: Scheme,
    parameters: Sequence[ParameterInfo],
    calibrations: Mapping[str, Calibration],
) -> dict[str, StoredTensor]:
    """Those whose format has codes have a `coding`. Any tensor refuses values that do not fit."""
    tensors = parameter_tensors(source, scheme, parameters)
    for parameter in parameters:
        name, format = parameter.names[0], scheme.layout.format_of(parameter)
        if name in tensors:
            tensors[name] = _checked(tensors[name], format)
            if format.has_codes and tensors[name].coding is None:
                coding = _coding(tensors[name], format, scheme.rounding, calibrations.get(name))
                tensors[name] = attrs.evolve(tensors[name], coding=coding)
    return tensors


def is_bare_decoder(source: Source) -> bool:
    """Whether the checkpoint says that it was saved without a head, as embedding models are."""
    match source.folder.settings("config.json").values.get("architectures"):
        case [str(name)]:
            bare = name.endswith("Model") and not name.endswith("HeadModel")
        case _:
            bare = False
    return bare or source.folder.has_file("1_Pooling/config.json")


def _head_parameters(parameters: Sequence[ParameterInfo]) -> list[str]:
    heads = {p.names[0].rpartition(".")[0] for p in parameters if p.role == Role.HEAD.value}
    return [p.names[0] for p in parameters if p.names[0].rpartition(".")[0] in heads]


def _coding(
    tensor: StoredTensor, format: Format, rounding: Rounding, calibration: Calibration | None
) -> Coding:
    rows, columns = tensor.shape
    lock = threading.Lock()

    @functools.cache
    def scale() -> float:
        step = math.ceil(READ_VALUES / columns)
        parts = (tensor.read(at, min(at + step, rows)) for at in range(0, rows, step))
        return float8_scale(max(float(np.abs(part).max()) for part in parts), format)

    def read(start: int, stop: int) -> Quantized:
        values, step = tensor.read(start, stop), math.ceil(_ROUND_VALUES / columns)
        if format.is_float8:
            with lock:
                shared = scale()
            return round_float8(values, format, shared)
        if calibration is not None:
            return calibration.quantize(values)
        parts = range(0, len(values), step)
        return Quantized.joined([rounding(values[at : at + step], format) for at in parts])

    return Coding(format, columns if format.is_float8 else format.group, read)


def _checked(tensor: StoredTensor, format: Format) -> StoredTensor:
    def check(values: np.ndarray, limit: float) -> None:
        largest = max(float(values.max()), -float(values.min()))
        if not math.isfinite(largest):
            raise CheckpointError(
                f"The tensor {tensor.name} holds NaN or infinity. The checkpoint is damaged: "
                "download it again."
            )
        if largest > limit:
            raise CheckpointError(
                f"The tensor {tensor.name} holds {largest:g}, which is too large to quantize. "
                "Use the quantization q0f32."
            )

    def read(start: int, stop: int) -> np.ndarray:
        wide = format in (Format.FLOAT32, Format.BFLOAT16)
        check(values := tensor.read(start, stop), 3.38e38 if wide else 65504)
        return values

    def read_codes(start: int, stop: int) -> Quantized:
        assert tensor.coding is not None
        rows = tensor.coding.read(start, stop)
        check(rows.scales, 65504)
        if format.is_float8:
            check(rows.codes.astype(np.float32), math.inf)
        return rows

    coding = tensor.coding and attrs.evolve(tensor.coding, read=read_codes)
    return attrs.evolve(tensor, read=read, coding=coding)
