"""Streams a converted folder's safetensors. The safetensors package needs all arrays in memory."""

import functools
import json
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from modelbay.checkpoint.converted_arrays import EXPONENTS, ParameterEntry, safetensors_dtype
from modelbay.checkpoint.tensors import Coding, MixedCoding, StoredTensor
from modelbay.errors import ModelbayError
from modelbay.pipeline.weights.pieces import Piece, write_pieces
from modelbay.pipeline.weights.tensors import READ_VALUES
from modelbay.progress import in_bytes
from modelbay.quantization.formats import FLOAT32, Format

SHARD_BYTES = 4 << 30


def write_shards(
    folder: Path,
    tensors: Mapping[str, StoredTensor],
    formats: Mapping[str, Sequence[Format]],
    title: str,
    threads: int,
) -> list[ParameterEntry]:
    """Write the tensors, and return their entries for the manifest.

    A matrix with several formats becomes an entry for each: NAME.0, NAME.1 and so on.
    """
    parts: dict[str, tuple[StoredTensor, Format]] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor.coding, MixedCoding):
            pairs = enumerate(zip(tensor.coding.parts, formats[name], strict=True))
            parts |= {f"{name}.{number}": pair for number, pair in pairs}
        else:
            parts[name] = tensor, formats[name][0]
    entries, exponents = _write_files(folder, parts, 1, title, threads)
    # Which matrices have exponents is known only now, after the other files' headers are written.
    late = {
        name + EXPONENTS: (StoredTensor(name, values.shape, "F32", _reader(values)), FLOAT32)
        for name, values in sorted(exponents.items())
    }
    if late:
        number = len({entry.file for entry in entries}) + 1
        entries += _write_files(folder, late, number, "Writing exponents", 1)[0]
    return entries


def _write_files(
    folder: Path,
    parts: Mapping[str, tuple[StoredTensor, Format]],
    number: int,
    title: str,
    threads: int,
) -> tuple[list[ParameterEntry], dict[str, np.ndarray]]:
    """Write shards from the file `number` on. Return their entries, and any row exponents."""
    entries, total, filled = [], 0, 0
    for name, (tensor, format) in parts.items():
        size = _size(_entry(name, tensor, format, 0))
        if filled and filled + size > SHARD_BYTES:
            filled, number = 0, number + 1
        entries.append(_entry(name, tensor, format, number))
        total, filled = total + size, filled + size
    if total > (free := shutil.disk_usage(folder).free):
        raise ModelbayError(
            f"The converted weights take {in_bytes(total)}, but {folder.parent} has "
            f"{in_bytes(free)} free. Make room there, or choose a folder on another disk."
        )
    files, exponents = {}, dict[str, np.ndarray]()
    for file in sorted({entry.file for entry in entries}):
        own = [entry for entry in entries if entry.file == file]
        starts = _write_header(folder / file, own)
        files[folder / file] = [
            piece for e in own for piece in _pieces(e, parts[e.name][0], starts, exponents)
        ]
    write_pieces(files, title, total, threads)
    return entries, exponents


def _reader(values: np.ndarray) -> Callable[[int, int], np.ndarray]:
    return lambda start, stop: values[start:stop]


def _entry(name: str, tensor: StoredTensor, format: Format, number: int) -> ParameterEntry:
    file = f"weights-{number:05}.safetensors"
    if not isinstance(coding := tensor.coding, Coding):
        return ParameterEntry(name, file, tensor.shape, format, 0, False)
    wide = any(array.dtype == np.float32 for array in coding.read(0, 1).arrays().values())
    return ParameterEntry(
        name, file, tensor.shape, format, coding.group, coding.order is not None, wide
    )


def _size(entry: ParameterEntry) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in entry.arrays().values())


def _write_header(path: Path, entries: Sequence[ParameterEntry]) -> dict[str, int]:
    """Write a header, and return each array's offset. Wide dtypes come first, so all align."""
    arrays = [item for entry in entries for item in entry.arrays().items()]
    header, starts, at = {}, {}, 0
    for name, (dtype, shape) in sorted(arrays, key=lambda item: -item[1][0].itemsize):
        starts[name], at = at, at + dtype.itemsize * math.prod(shape)
        header[name] = {
            "dtype": safetensors_dtype(dtype),
            "shape": shape,
            "data_offsets": [starts[name], at],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + at)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def _pieces(
    entry: ParameterEntry,
    tensor: StoredTensor,
    starts: Mapping[str, int],
    exponents: dict[str, np.ndarray],
) -> Iterator[Piece]:
    """The pieces that write one entry. As they run, they record row exponents in `exponents`."""
    rows = entry.shape[0] if entry.shape else 1
    step = math.ceil(READ_VALUES / math.prod(entry.shape[1:]))

    def make(first: int) -> list[tuple[int, np.ndarray]]:
        read = tensor.read_in(entry.format, first, min(first + step, rows))
        if read.exponents is not None:
            found = exponents.setdefault(entry.name, np.zeros(rows, np.float32))
            found[first : first + step] = read.exponents
        arrays = entry.arrays_of(read)
        if first == 0 and tensor.coding and tensor.coding.order is not None:
            arrays[f"{entry.name}.order"] = tensor.coding.order.astype(np.int32)
        return [
            (starts[n] + first * (a.nbytes // (a.shape or (1,))[0]), a) for n, a in arrays.items()
        ]

    return (functools.partial(make, first) for first in range(0, rows, step))
