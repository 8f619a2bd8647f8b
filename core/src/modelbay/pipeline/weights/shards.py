"""Writes a converted folder's safetensors. The library's own writer needs them all in memory."""

import functools
import json
import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from modelbay.checkpoint.converted_arrays import Entry, spelling
from modelbay.checkpoint.tensors import StoredTensor
from modelbay.errors import ModelbayError
from modelbay.pipeline.weights.pieces import Piece, write_pieces
from modelbay.pipeline.weights.tensors import READ_VALUES
from modelbay.progress import in_bytes
from modelbay.quantization.formats import Format

SHARD_BYTES = 4 << 30


def write_shards(
    folder: Path,
    tensors: Mapping[str, StoredTensor],
    formats: Mapping[str, Format],
    title: str,
    threads: int,
) -> list[Entry]:
    entries, total, filled, number = [], 0, 0, 1
    for name, tensor in tensors.items():
        size = _size(_entry(name, tensor, formats[name], 0))
        if filled and filled + size > SHARD_BYTES:
            filled, number = 0, number + 1
        entries.append(_entry(name, tensor, formats[name], number))
        total, filled = total + size, filled + size
    if total > (free := shutil.disk_usage(folder).free):
        raise ModelbayError(
            f"The converted weights take {in_bytes(total)}, but {folder.parent} has "
            f"{in_bytes(free)} free. Make room there, or choose a folder on another disk."
        )
    files = {}
    for file in sorted({entry.file for entry in entries}):
        own = [entry for entry in entries if entry.file == file]
        starts = _write_header(folder / file, own)
        files[folder / file] = [p for e in own for p in _pieces(e, tensors[e.name], starts)]
    write_pieces(files, title, total, threads)
    return entries


def _entry(name: str, tensor: StoredTensor, format: Format, number: int) -> Entry:
    file = f"weights-{number:05}.safetensors"
    if (coding := tensor.coding) is None:
        return Entry(name, file, tensor.shape, format, 0, False)
    wide = format.is_float8 or coding.read(0, 1).scales.dtype != np.float16
    return Entry(name, file, tensor.shape, format, coding.group, coding.order is not None, wide)


def _size(entry: Entry) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in entry.arrays().values())


def _write_header(path: Path, entries: Sequence[Entry]) -> dict[str, int]:
    """Returns where each array starts in the file. Wide dtypes come first, so all are aligned."""
    arrays = [item for entry in entries for item in entry.arrays().items()]
    header, starts, at = {}, {}, 0
    for name, (dtype, shape) in sorted(arrays, key=lambda item: -item[1][0].itemsize):
        starts[name], at = at, at + dtype.itemsize * math.prod(shape)
        header[name] = {
            "dtype": spelling(dtype),
            "shape": shape,
            "data_offsets": [starts[name], at],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + at)
    return {name: 8 + len(text) + start for name, start in starts.items()}


def _pieces(entry: Entry, tensor: StoredTensor, starts: Mapping[str, int]) -> Iterator[Piece]:
    rows = entry.shape[0] if entry.shape else 1
    step = math.ceil(READ_VALUES / math.prod(entry.shape[1:]))

    def make(first: int) -> list[tuple[int, np.ndarray]]:
        arrays = entry.rows_of(tensor, first, min(first + step, rows))
        return [
            (starts[n] + first * (a.nbytes // (a.shape or (1,))[0]), a) for n, a in arrays.items()
        ]

    return (functools.partial(make, first) for first in range(0, rows, step))
