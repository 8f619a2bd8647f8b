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
    """Rows of the matrix, and the ranks that reach them. A fused matrix has one for each part
    that is adapted, so that no work goes into the zeros between them."""

    start: int
    stop: int
    first_rank: int
    ranks: int


@attrs.frozen(kw_only=True)
class LowRank:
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
        """A gated matrix has two sides of so many `outputs`. No band may reach into both."""
        placed, line = [], 0
        for band in self.bands:
            side, start = divmod(band.start, outputs)
            panels = range(start // LINE, -(-(band.stop - side * outputs) // LINE))
            placed.append(PlacedBand(band, side, panels, line))
            line += self.adapters * len(panels) * band.ranks
        return placed


@attrs.frozen
class PlacedBand:
    band: Band
    side: int
    panels: range
    """Counted within its side."""
    first_line: int
