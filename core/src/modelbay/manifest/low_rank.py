"""The term that LoRA adapters add to a matrix product, and how its factors lie in memory.

A row `x` with the adapter `a` gets `up[a] @ (down[a] @ x)`. Both factors are arrays of *lines*,
which hold 32 values each:

- `down` as [adapter][tile of 8 ranks][group of 32 inputs][rank in the tile];
- `up`, band after band, as [panel of 32 rows][adapter][rank].

A line of float32 is 32 words. One of bfloat16 is 16, whose low halves are its first 16 values.
"""

from typing import Literal

import attrs

LINE, RANK_TILE = 32, 8


@attrs.frozen
class Band:
    """A range of a matrix's rows, and the LoRA ranks that affect them. A fused matrix has one band
    for each adapted part, so that no work is spent on the zeros between them."""

    start: int
    stop: int
    first_rank: int
    ranks: int


@attrs.frozen(kw_only=True)
class LowRank:
    """The sizes of all adapters' factors for one matrix."""

    adapters: int
    bands: tuple[Band, ...]
    dtype: Literal["float32", "bfloat16"]

    @property
    def rank(self) -> int:
        return max(band.first_rank + band.ranks for band in self.bands)

    @property
    def line_words(self) -> int:
        return LINE if self.dtype == "float32" else LINE // 2

    def down_lines(self, inputs: int) -> int:
        return self.adapters * self.rank * -(-inputs // LINE)

    def up_lines(self, outputs: int) -> int:
        return sum(
            self.adapters * len(each.panels) * each.band.ranks for each in self.place(outputs)
        )

    def place(self, outputs: int) -> list["PlacedBand"]:
        """Locate each band in `up`. A gated matrix has two sides of `outputs` rows each, and no
        band may span both."""
        placed, line = [], 0
        for band in self.bands:
            side, start = divmod(band.start, outputs)
            panels = range(start // LINE, -(-(band.stop - side * outputs) // LINE))
            placed.append(PlacedBand(band, side, panels, line))
            line += self.adapters * len(panels) * band.ranks
        return placed


@attrs.frozen
class PlacedBand:
    """A band with its position: the panels that it covers, and its first line in `up`."""

    band: Band
    side: int
    panels: range
    """Counted from the start of the band's side."""
    first_line: int
