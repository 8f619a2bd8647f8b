"""A worker's weights, cut out of the whole model's packed file. Nothing is rounded again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelbay.manifest import CUT_UNIT, Cut, Manifest, Weight
from modelbay.quantization.formats import Format
from modelbay.quantization.panels import PANEL, panel_rows, record_dtype

PIECE_BYTES = 16 << 20


def cut_weights(whole: Manifest, file: Path, part: Manifest) -> Iterator[tuple[int, np.ndarray]]:
    """The file that `part` describes, as small pieces with their offsets."""
    sources = {
        _identity(weight): (weight, offset)
        for weight, offset in zip(whole.weights, whole.weight_offsets, strict=True)
    }
    rows = {parameter.names[0]: parameter.shape[0] for parameter in whole.parameters}
    cuts = {parameter.names[0]: parameter.cut for parameter in part.parameters if parameter.cut}
    for weight, offset in zip(part.weights, part.weight_offsets, strict=True):
        source, start = sources[_identity(weight)]
        # Mapped one at a time, so that the driver's memory never holds the model.
        stored = np.memmap(file, source.dtype, "r", start, tuple(source.shape))
        cut = cuts.get(weight.parameter)
        for piece in _pieces(stored, weight, cut, rows[weight.parameter]):
            yield offset, np.array(piece, order="C")
            offset += piece.nbytes


def _identity(weight: Weight) -> tuple[object, ...]:
    return weight.parameter, weight.layout, weight.gated, weight.stack


def _pieces(stored: np.ndarray, weight: Weight, cut: Cut | None, rows: int) -> Iterator[np.ndarray]:
    if cut is None:
        flat = stored.reshape(-1).view(np.uint8)
        yield from (flat[at : at + PIECE_BYTES] for at in range(0, len(flat), PIECE_BYTES))
        return
    lanes = _source_lanes(weight, cut, rows)
    if weight.layout == "bias":
        yield np.where(lanes < 0, np.float32(0), stored[lanes])
        return
    first = cut.columns[0] // CUT_UNIT if cut.columns else 0
    records = stored[:, first : first + weight.shape[1]]
    step = max(1, PIECE_BYTES // records[0].nbytes)
    for at in range(0, len(lanes), step):
        yield _gather(records, lanes[at : at + step], Format(weight.layout))


def _source_lanes(weight: Weight, cut: Cut, rows: int) -> np.ndarray:
    """[panel, lane] of the part: where the whole has that output, or -1 for padding."""

    def places(count: int) -> np.ndarray:
        panels = list(panel_rows(count, weight.gated, weight.stack))
        place = np.empty(count, np.int64)
        for number, (start, stop) in enumerate(panels):
            place[start:stop] = number * PANEL + np.arange(stop - start)
        return place

    taken = np.concatenate([np.arange(start, stop) for start, stop in cut.rows])
    count = weight.shape[0] // PANEL if weight.layout == "bias" else weight.shape[0]
    lanes = np.full(count * PANEL, -1)
    lanes[places(len(taken))] = places(rows)[taken]
    return lanes.reshape(count, PANEL)


def _gather(records: np.ndarray, lanes: np.ndarray, format: Format) -> np.ndarray:
    panels = lanes[:, 0] // PANEL
    if np.array_equal(lanes, panels[:, None] * PANEL + np.arange(PANEL)):
        return records[panels]
    fields = records.view(record_dtype(format))[..., 0]
    gathered = np.zeros((len(lanes), fields.shape[1]), fields.dtype)
    panel, lane = np.nonzero(lanes >= 0)
    from_panel, from_lane = np.divmod(lanes[panel, lane], PANEL)
    for name in fields.dtype.names or ():
        gathered[name][panel, :, :, lane] = fields[name][from_panel, :, :, from_lane]
    return gathered[..., None].view(np.uint32)
