"""The arguments that a library's functions ask of their host, beside weights."""

import enum

import attrs

from modelbay.manifest.low_rank import LowRank
from modelbay.manifest.rope import Rope

HIDDEN = "hidden"
"""The stream that every block reads and writes."""


class RowField(enum.IntEnum):
    INDEX = 0
    """Of the token in its sequence. It decides its place in the KV cache."""
    CHUNK = 1
    SPAN_END = 2
    """The end of the tokens that see each other both ways; else the index plus 1."""
    SAVE = 3
    """The slot that gets the recurrent state after this token, or -1."""
    OVERFLOW = 4
    """-1. The first block whose keys or values exceed float16 writes its number here."""


class ChunkField(enum.IntEnum):
    FIRST_ROW = 0
    ROWS = 1
    SLOT = 2
    """Where the recurrent state before the chunk lies; -1 at a sequence's start."""


class DrawField(enum.IntEnum):
    """A step's table may end before `GAP`, `TOP_P` or `TOP_K`, which saves their launches."""

    SHARPNESS = 0
    """1 / temperature, or 0 for the likeliest token."""
    COARSE = 1
    FINE = 2
    """Two random numbers in (0, 1]."""
    MASK = 3
    """Its number among the `TokenMasks`, or -1."""
    GAP = 4
    """How far a logit may lie below the largest, which is what min-p comes to."""
    TOP_P = 5
    TOP_K = 6
    """Each is 0 if it keeps all."""


class AdjustmentField(enum.IntEnum):
    DRAW = 0
    """The row among the draws, or -1 for a line that only fills the table."""
    TOKEN = 1
    PENALTY = 2
    """It divides a positive logit, and multiplies a negative one."""
    BIAS = 3
    """It is added after that."""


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
    """An id that is not counted, and whose own position is -1."""


@attrs.frozen
class TokenTypes:
    """int32 [tokens]: 1 in the second text of a pair, and else 0."""


@attrs.frozen
class Angles:
    """float32 [tokens, rope.dims]."""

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
    """float32 [tokens, 1 + width]: 1 and then the tower's features, or zeros for a text's token."""

    width: int


@attrs.frozen
class Picks:
    """int32 [rows]: the rows that are wanted of an entry point."""

    entry_point: str


@attrs.frozen
class Draws:
    """float32 [rows, DrawField]: how each token is chosen."""


@attrs.frozen
class Adjustments:
    """float32 [lines, AdjustmentField]: at most one for a draw's token. A lone line is ignored."""


@attrs.frozen
class TokenMasks:
    """uint32 [words]: for each mask a bit for each token, which is 1 if it is allowed. Each takes
    whole words. A lone word stands for no mask."""


@attrs.frozen
class RowAdapters:
    """int32 [tokens], or [rows] of an entry point: the number of each one's adapter, or -1."""

    entry_point: str | None


@attrs.frozen
class KeptRows:
    """int32 [kept], ascending: the rows that any entry point reads, and at least one."""


@attrs.frozen
class SkippedAttention:
    """int32 [tokens]: the block that has only to store a token's keys and values, or -1."""


RowInput = Positions | TokenTypes | Angles | RowTable | RowAdapters | Picks


@attrs.frozen
class Kept:
    """An input of a call that gets only the `KeptRows`. Picks then count among those."""

    of: RowInput


@attrs.frozen
class Factor:
    """uint32 [words]: `up` or `down` of every adapter, for one matrix."""

    parameter: str
    is_up: bool
    width: int
    """The matrix's outputs, or its inputs."""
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
    """Whether it holds each patch's row, column and window. The tower's other inputs, which are a
    step's, are made from it."""


@attrs.frozen
class BlockNumber:
    """int32 [1]. It is an argument so that equal blocks stay one function."""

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
"""Made anew for each step."""
Input = StepInput | Stream | PictureArray | BlockNumber | StateTensor | Factor
