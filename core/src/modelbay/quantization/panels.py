"""Where the rows of a matrix lie in the one uint32 tensor that a kernel reads it from.

A panel is 32 outputs, and holds their blocks (see `records.py`) in the order of the inputs. The
panels of a gated matrix alternate: the gate's, then the value's. The matrices of a stack, one for
each expert or head, follow one another. Sizes are padded with zeros.

A matrix with several formats has a section for each run of panels in which a format occurs. Where
the format changes inside a panel, both sections have that panel, each with zeros for the other's
outputs, and a kernel adds the two.

After the sections come the exponents: an int32 for each output, in the order of the panels. The
output's weights are multiplied by that power of two, so that no row is too small or too large for
float16 scales. Nearly all are zero.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from modelbay.errors import RequestError
from modelbay.manifest import Weight
from modelbay.quantization.formats import GROUP, Format, RowRange, whole_groups
from modelbay.quantization.records import PANEL, block_records, block_words

_LINE_WORDS = 16


@attrs.frozen(kw_only=True)
class Section:
    """Panels in one format, as [matrix of the stack][column][side][block][word].

    A column is 32 outputs, and a side is the gate (0) or the value (1).
    """

    format: Format
    columns: range
    sides: range
    start: int
    """The section's first word in the tensor."""
    skipped: int
    """The number of records in the first block that lie before a shard's first input."""
    blocks: int
    """The number of blocks in a panel."""

    @property
    def panel_words(self) -> int:
        return self.blocks * block_words(self.format)

    @property
    def panels(self) -> int:
        """The number of panels in one matrix of the stack."""
        return len(self.columns) * len(self.sides)


@attrs.frozen(kw_only=True)
class Packing:
    """The layout of one packed matrix, or of a stack of them."""

    ranges: tuple[RowRange, ...]
    """The rows of one matrix of the stack. If it is gated, the first half are the gate's."""
    inputs: int
    gated: bool = False
    stack: int = 1
    first_input: int = 0
    """Where a shard's inputs begin among those of the whole matrix; a multiple of 32."""

    @classmethod
    def of(cls, weight: Weight) -> Self:
        return cls(
            ranges=weight.ranges,
            inputs=weight.inputs,
            gated=weight.gated,
            stack=weight.stack,
            first_input=weight.first_input,
        )

    @property
    def formats(self) -> list[Format]:
        return list(dict.fromkeys(each.format for each in self.ranges))

    @property
    def rotated(self) -> bool:
        if len({(each.rotated, each.coarse_inputs) for each in self.formats}) > 1:
            raise RequestError(
                "A matrix cannot mix a rotated format with another. Choose one kind."
            )
        return self.formats[0].rotated

    @property
    def sides(self) -> int:
        return 2 if self.gated else 1

    @property
    def outputs(self) -> int:
        """The number of outputs of one matrix of the stack, after gating."""
        return sum(each.rows for each in self.ranges) // self.sides

    @property
    def columns(self) -> int:
        return whole_groups(self.outputs, PANEL)

    @property
    def groups(self) -> int:
        """The number of records in a panel that a kernel reads."""
        return whole_groups(self.inputs)

    @property
    def padded_rows(self) -> int:
        """The length of the exponents, and of a bias."""
        return self.stack * self.columns * self.sides * PANEL

    @functools.cached_property
    def sections(self) -> tuple[Section, ...]:
        found, start = [], 0
        for format in self.formats:
            skipped = self.first_input // GROUP % block_records(format)
            blocks = whole_groups(skipped + self.groups, block_records(format))
            for columns, sides in self._runs(format):
                section = Section(
                    format=format,
                    columns=columns,
                    sides=sides,
                    start=start,
                    skipped=skipped,
                    blocks=blocks,
                )
                found.append(section)
                start = self.end_of(section)
        return tuple(found)

    @property
    def exponents_start(self) -> int:
        return self.end_of(self.sections[-1])

    @property
    def shape(self) -> tuple[int]:
        return (self.exponents_start + self.padded_rows,)

    def rows_in(self, section: Section, panels: range) -> np.ndarray:
        """[panel, output]: the row of the stack that is stored there, or -1 for none."""
        shape = self.stack, len(section.columns), len(section.sides)
        matrix, column, side = np.unravel_index(np.array(panels)[:, None], shape)
        output = (column + section.columns.start) * PANEL + np.arange(PANEL)
        row = (side + section.sides.start) * self.outputs + output
        own = (output < self.outputs) & self._has(section.format, row)
        return np.where(own, matrix * self.sides * self.outputs + row, -1)

    def places_in(self, section: Section, rows: np.ndarray) -> np.ndarray:
        """For rows of the stack, `panel * 32 + output` within a section, or -1 if not in it."""
        matrix, side, output = np.unravel_index(rows, (self.stack, self.sides, self.outputs))
        own = self._has(section.format, side * self.outputs + output)
        column, side = output // PANEL - section.columns.start, side - section.sides.start
        for index, among in ((column, section.columns), (side, section.sides)):
            own &= (index >= 0) & (index < len(among))
        panel = (matrix * len(section.columns) + column) * len(section.sides) + side
        return np.where(own, panel * PANEL + output % PANEL, -1)

    def padded_places(self, rows: np.ndarray) -> np.ndarray:
        """The index of each of these rows of the stack among the exponents."""
        return _padded_places(rows, self.stack, self.sides, self.outputs)

    def end_of(self, section: Section) -> int:
        """The word at which the next section starts, on a cache line."""
        words = self.stack * section.panels * section.panel_words
        return section.start + words + -words % _LINE_WORDS

    def _has(self, format: Format, rows: np.ndarray) -> np.ndarray:
        """Whether each of these rows of one matrix is in the format."""
        ends = np.cumsum([each.rows for each in self.ranges])
        matches = np.array([*(each.format == format for each in self.ranges), False])
        return matches[np.searchsorted(ends, rows, side="right")]

    def _runs(self, format: Format) -> Iterator[tuple[range, range]]:
        """The columns and the sides of each section that a format needs."""
        used = np.zeros((self.sides, self.columns * PANEL), bool)
        rows = np.arange(self.sides * self.outputs).reshape(self.sides, -1)
        used[:, : self.outputs] = self._has(format, rows)
        columns = used.reshape(self.sides, -1, PANEL).max(axis=2)
        together = bool((columns == columns[0]).all())
        for sides in [range(self.sides)] if together else [range(1), range(1, 2)]:
            edges = np.flatnonzero(np.diff(columns[sides.start], prepend=False, append=False))
            yield from ((range(*pair), sides) for pair in edges.reshape(-1, 2).tolist())


def padded_places(rows: int, gated: bool, stack: int) -> np.ndarray:
    """Where each row of a stack lies in the order of the panels, as in a bias or the exponents."""
    sides = 2 if gated else 1
    return _padded_places(np.arange(rows), stack, sides, rows // (stack * sides))


def _padded_places(rows: np.ndarray, stack: int, sides: int, outputs: int) -> np.ndarray:
    matrix, side, output = np.unravel_index(rows, (stack, sides, outputs))
    panel = (matrix * whole_groups(outputs, PANEL) + output // PANEL) * sides + side
    return panel * PANEL + output % PANEL


def locate_rows(sizes: Sequence[int], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the range that holds it, and its index among all the rows of that range.

    Ranges of the given `sizes` repeat down the matrix.
    """
    starts = np.array(list(itertools.accumulate(sizes, initial=0)))
    repeat, row = np.divmod(rows, starts[-1])
    number = np.searchsorted(starts, row, side="right") - 1
    return number, repeat * np.array(sizes)[number] + row - starts[number]
