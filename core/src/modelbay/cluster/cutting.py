"""Slices a worker's weights out of the whole model's packed file, without quantizing again."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelbay.manifest import Cut, Manifest, Weight
from modelbay.quantization.formats import GROUP
from modelbay.quantization.panels import Packing, Section, padded_places
from modelbay.quantization.records import PANEL, block_dtype, block_records

PIECE_BYTES = 16 << 20


def cut_weights(whole: Manifest, file: Path, part: Manifest) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the weights file that `part` describes, as small pieces with their offsets."""
    sources = {
        _identity(weight): (weight, offset)
        for weight, offset in zip(whole.weights, whole.weight_offsets, strict=True)
    }
    shapes = {parameter.names[0]: parameter.shape for parameter in whole.parameters}
    cuts = {parameter.names[0]: parameter.cut for parameter in part.parameters if parameter.cut}
    for weight, offset in zip(part.weights, part.weight_offsets, strict=True):
        source, start = sources[_identity(weight)]
        # Mapped one at a time, so that the driver's memory never holds the model.
        stored = np.memmap(file, source.dtype, "r", start, tuple(source.shape))
        rows = shapes[weight.parameter][0] if weight.parameter in cuts else 0
        for piece in _pieces(stored, source, weight, cuts.get(weight.parameter), rows):
            yield offset, np.array(piece, order="C")
            offset += piece.nbytes


def _identity(weight: Weight) -> tuple[object, ...]:
    return weight.parameter, weight.layout, weight.gated


def _pieces(
    stored: np.ndarray, source: Weight, weight: Weight, cut: Cut | None, rows: int
) -> Iterator[np.ndarray]:
    """Yield one weight's bytes for a shard. `rows` is the whole matrix's row count."""
    if cut is None:
        flat = stored.reshape(-1).view(np.uint8)
        yield from (flat[at : at + PIECE_BYTES] for at in range(0, len(flat), PIECE_BYTES))
        return
    taken = np.concatenate([np.arange(start, stop) for start, stop in cut.rows])

    def in_panel_order(values: np.ndarray, size: int) -> np.ndarray:
        own, places = np.zeros(size, values.dtype), padded_places(rows, source.gated, source.stack)
        own[padded_places(len(taken), weight.gated, weight.stack)] = values[places[taken]]
        return own

    if weight.layout == "plain":
        yield stored[taken][:, slice(*cut.columns)] if cut.columns else stored[taken]
    elif weight.layout == "bias":
        yield in_panel_order(stored, weight.shape[0])
    else:
        whole, packing = Packing.of(source), Packing.of(weight)
        for section in packing.sections:
            panels = range(packing.stack * section.panels)
            step = max(1, PIECE_BYTES // (4 * section.panel_words))
            for first in panels[::step]:
                own = packing.rows_in(section, panels[first : first + step])
                yield _gather(stored, whole, section, packing.first_input, taken[own], own >= 0)
            filled = section.start + len(panels) * section.panel_words
            if padding := packing.end_of(section) - filled:
                yield np.zeros(padding, np.uint32)
        yield in_panel_order(stored[whole.exponents_start :], packing.padded_rows)


def _gather(
    stored: np.ndarray,
    whole: Packing,
    section: Section,
    first_input: int,
    rows: np.ndarray,
    used: np.ndarray,
) -> np.ndarray:
    """Build panels of a shard's section from the whole matrix. `rows` has each output's row in the
    whole matrix, and `used` is false for padding."""
    dtype = block_dtype(section.format)
    first = first_input // GROUP // block_records(section.format)
    gathered = np.zeros((len(rows), section.blocks), dtype)
    for source in (each for each in whole.sections if each.format == section.format):
        words = stored[source.start :][: whole.stack * source.panels * source.panel_words]
        blocks = words.view(dtype).reshape(-1, source.blocks)[:, first : first + section.blocks]
        places = np.where(used, whole.places_in(source, rows), -1)
        panels = places[:, 0] // PANEL
        if panels.min() >= 0 and np.array_equal(places, panels[:, None] * PANEL + np.arange(PANEL)):
            return blocks[panels].view(np.uint32)
        panel, lane = np.nonzero(places >= 0)
        from_panel, from_lane = np.divmod(places[panel, lane], PANEL)
        for name in dtype.names or ():
            gathered[name][panel, :, :, lane] = blocks[name][from_panel, :, :, from_lane]
    return gathered.view(np.uint32)
