"""What the engine asks of a model in one step, and what it gets back, wherever the model runs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from modelbay.errors import ModelbayError
from modelbay.manifest import LOGITS, TOKENS

NO_PAGE = -1
"""In a chunk's page table, a page that has been freed behind the window."""

Streams = dict[str, np.ndarray]
"""What one pipeline stage passes to the next. Only the model's library knows the names."""


@attrs.frozen(kw_only=True, eq=False)
class Draw:
    """The parameters with which the device samples one token. The defaults are greedy."""

    sharpness: float = 0.0
    """1 / temperature."""
    shares: tuple[float, float] = (1.0, 1.0)
    """Random numbers in (0, 1]."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    adjustments: np.ndarray | None = None
    """[tokens, 3]: a token, its repetition penalty, and what is then added to its logit."""
    allowed: np.ndarray | None = None
    """A bit mask of the allowed tokens, as bytes with the lowest bit first."""


@attrs.frozen
class Capacity:
    """How much state a runner holds."""

    pages: Sequence[int]
    """The number of KV pages in each cache group."""
    slots: int = 0


@attrs.frozen
class Chunk:
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    length: int
    """The length of the whole sequence, on which longrope depends."""
    pages: Sequence[Sequence[int]]
    """For each cache group, the sequence's pages from its first token to the chunk's last or
    beyond. `NO_PAGE` may stand only for a page that no token of the chunk attends to."""
    embedded: Sequence[tuple[int, np.ndarray]] = ()
    """Features from `embed_picture`, each with the offset in the chunk of their first token."""
    slot: int | None = None
    """The slot that holds the recurrent state before `start`; `None` if `start` is 0."""
    saves: Mapping[int, int] = attrs.field(factory=dict)
    """Maps n (start < n <= stop) to the slot that gets the recurrent state after n tokens. That may
    be the chunk's own `slot`, but never one that another chunk of the step uses."""
    positions: np.ndarray | None = None
    """int [tokens, 3]: the rope positions, if they are not the tokens' indices."""
    spans: Sequence[tuple[int, int]] = ()
    """Ranges (start, stop) of the sequence's tokens that attend to each other bidirectionally. Each
    lies within the chunk."""
    second_text: int | None = None
    """In a pair of texts, the index of the first token whose type is 1."""
    adapter: int | None = None
    """The index of the LoRA adapter. A model without adapters, such as a draft, ignores it."""

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class PageCopy(NamedTuple):
    group: int
    source: int
    target: int


@attrs.frozen
class Step:
    """Chunks of different sequences, and the outputs wanted. Rows are numbered across chunks."""

    chunks: Sequence[Chunk]
    logits: Sequence[int] = ()
    """The rows whose logits are wanted."""
    outputs: Mapping[str, Sequence[int]] = attrs.field(factory=dict)
    """The rows that are wanted of other entry points, such as "states"."""
    draws: Mapping[int, Draw] = attrs.field(factory=dict)
    """The rows for which the device samples a token."""
    streams: Streams = attrs.field(factory=dict)
    """For a later pipeline stage, the previous stage's output. For a draft head, its features."""
    copies: Sequence[PageCopy] = ()
    """Pages to copy before the step runs, so that a fork gets its own partly filled page."""

    @property
    def rows_of(self) -> dict[str, Sequence[int]]:
        """The wanted rows of each entry point that has any."""
        wanted = {LOGITS: self.logits, **self.outputs, TOKENS: list(self.draws)}
        return {name: rows for name, rows in wanted.items() if len(rows)}


def _no_rows() -> np.ndarray:
    return np.empty((0, 0), np.float32)


@attrs.frozen(kw_only=True)
class StepResult:
    """A step's outputs, with rows in the order asked for. The caller may modify the arrays, and
    later steps do not."""

    logits: np.ndarray = attrs.field(factory=_no_rows)
    outputs: Mapping[str, np.ndarray] = attrs.field(factory=dict)
    tokens: Sequence[int] = ()
    """The token of each draw; -1 if its logits are not finite."""
    errors: Mapping[int, ModelbayError] = attrs.field(factory=dict)
    """Errors by chunk index. Such a chunk's rows, and the state that it wrote, are invalid."""
    streams: Streams = attrs.field(factory=dict)
    """What a later stage of a pipeline reads."""


class StepFuture(Protocol):
    def result(self) -> StepResult:
        """Waits for the step."""


class Runner(Protocol):
    """A model with its state. Steps take effect in the order submitted, so a step may rely on
    those before it without waiting for their results."""

    @property
    def vocab_size(self) -> int: ...

    def is_long(self, length: int) -> bool:
        """Whether a sequence of this length is rotated by longrope's long factors."""

    def submit(self, step: Step) -> StepFuture:
        """The caller may change the step's lists once this has returned."""

    def embed_picture(self, arrays: Mapping[str, np.ndarray], tiles: int = 1) -> Future[np.ndarray]:
        """Start the vision tower. Steps may go on meanwhile; cancel the future to stop it soon."""

    def close(self) -> None:
        """Shut down. Any thread may call it, to interrupt a wait for a result."""
