"""The arguments other than weights that the host passes to a library's functions.

Each class stands for one kind of argument, and its name is stored in manifests.
"""

import enum

import attrs

from modelbay.manifest.low_rank import LowRank
from modelbay.manifest.rope import Rope

HIDDEN = "hidden"
"""The stream that every block reads and writes."""


class RowField(enum.IntEnum):
    """The columns of the `RowTable`."""

    INDEX = 0
    """The token's index in its sequence, which decides its place in the KV cache."""
    CHUNK = 1
    SPAN_END = 2
    """The end of the token's bidirectional span; outside a span, its index plus 1."""
    SAVE = 3
    """The slot that gets the recurrent state after this token, or -1."""
    OVERFLOW = 4
    """Starts as -1. The first block whose keys or values overflow float16 writes its number."""


class ChunkField(enum.IntEnum):
    """The columns of the `ChunkTable`."""

    FIRST_ROW = 0
    ROWS = 1
    SLOT = 2
    """The slot with the recurrent state before the chunk; -1 at a sequence's start."""


class DrawField(enum.IntEnum):
    """The columns of `Draws`. The table may end before `GAP`, `TOP_P` or `TOP_K`, which saves the
    kernel launches for those."""

    SHARPNESS = 0
    """1 / temperature, or 0 for the likeliest token."""
    COARSE = 1
    FINE = 2
    """Two random numbers in (0, 1]. The first picks a `STRETCH` of tokens, the second a token."""
    MASK = 3
    """The index of the row's mask in `TokenMasks`, or -1."""
    GAP = 4
    """Min-p, as the distance that a logit may lie below the largest."""
    TOP_P = 5
    TOP_K = 6
    """`TOP_P` and `TOP_K` are 0 when they are off."""


class AdjustmentField(enum.IntEnum):
    """The columns of `Adjustments`."""

    DRAW = 0
    """The row of `Draws` to adjust, or -1 for a line that only pads the table."""
    TOKEN = 1
    PENALTY = 2
    """The repetition penalty, which divides a positive logit and multiplies a negative one."""
    BIAS = 3
    """Added to the logit after the penalty."""


@attrs.frozen
class Stream:
    """float32 [tokens, ...], from an earlier call of the step."""

    name: str


@attrs.frozen
class TokenIds:
    """int32 [tokens]."""


@attrs.frozen
class Positions:
    """int32 [tokens]: each token's index in its sequence."""

    padding: int | None = None
    """A token id that is not counted, and whose own position is -1."""


@attrs.frozen
class TokenTypes:
    """int32 [tokens]: 1 in the second text of a pair, and else 0."""


@attrs.frozen
class Angles:
    """float32 [tokens, rope.dims]: each token's cosines, then its sines."""

    rope: Rope


@attrs.frozen
class RowTable:
    """int32 [tokens, RowField]."""


@attrs.frozen
class ChunkTable:
    """int32 [chunks, ChunkField]."""


@attrs.frozen
class PageTable:
    """int32 [chunks, pages]: each sequence's pages in the cache group with this window."""

    window: int | None


@attrs.frozen
class PictureRows:
    """float32 [tokens, 1 + width]: 1 and then the tower's features, or zeros for a text token."""

    width: int


@attrs.frozen
class Picks:
    """int32 [rows]: the rows for which an entry point's output is wanted."""

    entry_point: str


@attrs.frozen
class Draws:
    """float32 [rows, DrawField]: the sampling parameters of each row."""


@attrs.frozen
class Adjustments:
    """float32 [lines, AdjustmentField]: penalties and logit biases, at most one line for each draw
    and token. A table of a single line means none."""


@attrs.frozen
class TokenMasks:
    """uint32 [words]: masks with one bit per token, which is 1 if the token is allowed. Each mask
    takes whole words. A table of a single word means none."""


@attrs.frozen
class RowAdapters:
    """int32 [tokens], or [rows] of an entry point: each row's LoRA adapter, or -1."""

    entry_point: str | None


@attrs.frozen
class KeptRows:
    """int32 [kept], ascending: the rows that any entry point reads, and at least one."""


@attrs.frozen
class SkippedAttention:
    """int32 [tokens]: the block that only caches the token's keys and values, without computing its
    attention; or -1."""


RowInput = Positions | TokenTypes | Angles | RowTable | RowAdapters | Picks


@attrs.frozen
class Kept:
    """A row input reduced to the `KeptRows`. `Picks` then index the kept rows."""

    of: RowInput


@attrs.frozen
class Factor:
    """uint32 [words]: the LoRA factor `up` or `down` of every adapter, for one matrix."""

    parameter: str
    is_up: bool
    width: int
    """The matrix's number of outputs for `up`, or of inputs for `down`."""
    sizes: LowRank

    @property
    def words(self) -> int:
        lines = self.sizes.up_lines if self.is_up else self.sizes.down_lines
        return lines(self.width) * self.sizes.line_words


@attrs.frozen
class PictureArray:
    """One of the arrays that `preprocess_image` makes."""

    name: str
    dtype: str
    places: bool = False
    """Whether it holds each patch's row, column and window. The tower's step inputs, such as rope
    angles, are computed from it."""


@attrs.frozen
class BlockNumber:
    """int32 [1]: the block's index. As an argument, it lets equal blocks share one function."""

    number: int


@attrs.frozen
class StateTensor:
    """All pages or slots of one of the manifest's states. Kernels write to it."""

    number: int


StepInput = (
    TokenIds
    | Positions
    | TokenTypes
    | Angles
    | RowTable
    | ChunkTable
    | PageTable
    | PictureRows
    | Picks
    | Draws
    | Adjustments
    | TokenMasks
    | RowAdapters
    | KeptRows
    | SkippedAttention
    | Kept
)
"""The inputs that are computed anew for each step."""
Input = StepInput | Stream | PictureArray | BlockNumber | StateTensor | Factor
