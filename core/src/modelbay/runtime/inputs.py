"""Builds a library's input arrays from a step, and checks their indices, as kernels do not."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from modelbay.manifest import Manifest, inputs
from modelbay.manifest.inputs import AdjustmentField, DrawField, RowField, StepInput
from modelbay.runtime.step import NO_PAGE, Capacity, Draw, Step
from modelbay.target import PAGE

_NO_GAP, _LEAST_TOP_P, _LEAST_TABLE = 1e38, 1e-30, 1024


class StepArrays:
    """Makes each `StepInput` of one step on demand."""

    def __init__(
        self, step: Step, manifest: Manifest, capacity: Capacity, vocab_size: int, padded: bool
    ) -> None:
        """If `padded`, page tables are widened to a power of two, so that shapes recur."""
        self._padded = padded
        self._step, self._chunks, self._manifest = step, step.chunks, manifest
        self._capacity, self._vocab_size = capacity, vocab_size
        self._counts = [len(chunk.tokens) for chunk in step.chunks]
        *self._firsts, self.rows = itertools.accumulate(self._counts, initial=0)
        self._indices = np.concatenate([np.arange(c.start, c.stop) for c in step.chunks])

    def make(self, wanted: StepInput) -> np.ndarray:
        match wanted:
            case inputs.TokenIds():
                ids = list(itertools.chain.from_iterable(chunk.tokens for chunk in self._chunks))
                return _within(ids, 0, self._vocab_size, "a token id")
            case inputs.Positions(padding):
                return (self._indices if padding is None else self._without(padding)).astype("i4")
            case inputs.TokenTypes():
                seconds = np.array([chunk.second_text or chunk.stop for chunk in self._chunks])
                return (self._indices >= seconds.repeat(self._counts)).astype(np.int32)
            case inputs.Angles(rope):
                lengths = np.array([chunk.length for chunk in self._chunks]).repeat(self._counts)
                return rope.angles(self._positions(), lengths)
            case inputs.RowTable():
                return self._row_table()
            case inputs.ChunkTable():
                slots = [-1 if chunk.slot is None else chunk.slot for chunk in self._chunks]
                slots_at = _within(slots, -1, self._capacity.slots, "a slot")
                return np.array([self._firsts, self._counts, slots_at], np.int32).T
            case inputs.PageTable(window):
                return self._page_table(self._manifest.windows.index(window))
            case inputs.PictureRows(width):
                return self._picture_rows(width)
            case inputs.Picks(entry_point):
                return _within(self._step.rows_of[entry_point], 0, self.rows, "a row")
            case inputs.RowAdapters(entry_point):
                own = [-1 if chunk.adapter is None else chunk.adapter for chunk in self._chunks]
                rows = np.repeat(np.array(own, np.int32), self._counts)
                return rows if entry_point is None else rows[self.make(inputs.Picks(entry_point))]
            case inputs.KeptRows():
                return self._kept
            case inputs.SkippedAttention():
                blocks = [self._manifest.skipping_block] * self.rows
                for row in self._kept.tolist():
                    blocks[row] = -1
                return np.array(blocks, np.int32)
            case inputs.Kept(inputs.Picks() as picks):
                return self._kept.searchsorted(self.make(picks)).astype(np.int32)
            case inputs.Kept(whole):
                return self.make(whole)[self._kept]
            case inputs.Draws():
                return _draws(self._step.draws.values())
            case inputs.Adjustments():
                return _adjustments(self._step.draws.values(), self._vocab_size)
            case inputs.TokenMasks():
                return _masks(self._step.draws.values(), self._vocab_size)

    @functools.cached_property
    def _kept(self) -> np.ndarray:
        read = set(itertools.chain.from_iterable(self._step.rows_of.values()))
        return _within(sorted(read) or [0], 0, self.rows, "a row")

    def _without(self, padding: int) -> np.ndarray:
        """Each token's position, not counting the `padding` tokens, which get -1."""
        if any(chunk.start for chunk in self._chunks):
            raise IndexError("only a whole sequence has positions without its padding")
        counted = self.make(inputs.TokenIds()) != padding
        before = counted.cumsum() - counted
        return np.where(counted, before - before[self._firsts].repeat(self._counts), -1)

    def _positions(self) -> np.ndarray:
        if all(chunk.positions is None for chunk in self._chunks):
            return self._indices
        positions = self._indices[:, None].repeat(3, 1)
        for chunk, first in zip(self._chunks, self._firsts, strict=True):
            if chunk.positions is not None:
                positions[first : first + len(chunk.tokens)] = chunk.positions
        return positions

    def _row_table(self) -> np.ndarray:
        table = np.full((self.rows, len(RowField)), -1, np.int32)
        table[:, RowField.INDEX] = self._indices
        table[:, RowField.CHUNK] = np.arange(len(self._chunks)).repeat(self._counts)
        table[:, RowField.SPAN_END] = self._indices + 1
        for chunk, first in zip(self._chunks, self._firsts, strict=True):
            shift = first - chunk.start
            for start, stop in chunk.spans:
                if not chunk.start <= start < stop <= chunk.stop:
                    raise IndexError("a span leaves its chunk")
                table[start + shift : stop + shift, RowField.SPAN_END] = stop
            for after, slot in chunk.saves.items():
                if not (chunk.start < after <= chunk.stop and 0 <= slot < self._capacity.slots):
                    raise IndexError("a saved state is out of range")
                table[after - 1 + shift, RowField.SAVE] = slot
        return table

    def _page_table(self, group: int) -> np.ndarray:
        used = [-(-chunk.stop // PAGE) for chunk in self._chunks]
        width = power_of_two(max(used)) if self._padded else max(used)
        pages: list[int] = []
        for chunk, count in zip(self._chunks, used, strict=True):
            if len(chunk.pages[group]) < count:
                raise IndexError("a chunk has too few pages")
            pages += [*chunk.pages[group][:count], *[0] * (width - count)]
        table = _within(pages, NO_PAGE, self._capacity.pages[group], "a page")
        # Kernels never use a freed page, but may prefetch it, so its index must be valid.
        return np.maximum(table, 0).reshape(-1, width)

    def _picture_rows(self, width: int) -> np.ndarray:
        rows = np.zeros((self.rows, 1 + width), np.float32)
        for chunk, first in zip(self._chunks, self._firsts, strict=True):
            for offset, features in chunk.embedded:
                own = rows[first + offset :][: len(features)]
                own[:, 0], own[:, 1:] = 1, features
        return rows


def _draws(draws: Collection[Draw]) -> np.ndarray:
    lines, masks, fields = [], itertools.count(), int(DrawField.GAP)
    for draw in draws:
        mask = -1 if draw.allowed is None else next(masks)
        gap = -math.log(draw.min_p) / draw.sharpness if draw.min_p else _NO_GAP
        top_p = max(draw.top_p, _LEAST_TOP_P) if draw.top_p < 1 else 0
        lines.append([draw.sharpness, *draw.shares, mask, min(gap, _NO_GAP), top_p, draw.top_k])
        used = {DrawField.GAP: draw.min_p, DrawField.TOP_P: top_p, DrawField.TOP_K: draw.top_k}
        fields = max(fields, *(field + 1 if value else 0 for field, value in used.items()))
    return np.array([line[:fields] for line in lines], np.float32)


def _adjustments(draws: Collection[Draw], vocab_size: int) -> np.ndarray:
    own = [(n, draw.adjustments) for n, draw in enumerate(draws) if draw.adjustments is not None]
    count, done = sum(len(lines) for _, lines in own), 0
    size = max(power_of_two(count), _LEAST_TABLE) if own else 1
    table = np.full((size, len(AdjustmentField)), -1, np.float32)
    for number, lines in own:
        if len(lines):
            _within(lines[:, 0].tolist(), 0, vocab_size, "a token id")
        part = table[done : (done := done + len(lines))]
        part[:, AdjustmentField.DRAW], part[:, AdjustmentField.TOKEN :] = number, lines
    return table


def _masks(draws: Collection[Draw], vocab_size: int) -> np.ndarray:
    if not (own := [draw.allowed for draw in draws if draw.allowed is not None]):
        return np.zeros(1, np.uint32)
    table = np.zeros((max(power_of_two(len(own)), 2), -(-vocab_size // 32)), np.uint32)
    for words, allowed in zip(table, own, strict=False):
        words.view(np.uint8)[: len(allowed)] = allowed[: words.nbytes]
    return table.reshape(-1)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _within(values: Sequence[int], least: int, end: int, what: str) -> np.ndarray:
    """`values` as int32, after checking that all are in `range(least, end)`.

    For a step's few values, Python's `min` and `max` are faster than NumPy's.
    """
    if not least <= min(values) <= max(values) < end:
        raise IndexError(f"{what} is out of range")
    return np.array(values, np.int32)
