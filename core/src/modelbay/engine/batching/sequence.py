"""A sequence of tokens, how much of it is in the KV cache, and its keys in the prefix cache."""

import hashlib
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import attrs
import numpy as np

from modelbay.plugin import PictureInput
from modelbay.runtime.step import Chunk, PageCopy
from modelbay.target import PAGE

_ROW_BITS = 24


@attrs.define(eq=False)
class Picture:
    """A picture in a prompt. Its placeholder tokens are negative numbers derived from its content,
    so the prefix cache tells pictures apart as it does text."""

    given: PictureInput
    embeddings: np.ndarray | None = None
    number: int = attrs.field(init=False)
    """A hash of the preprocessed arrays."""

    def __attrs_post_init__(self) -> None:
        digest = hashlib.sha256()
        for name, array in self.given.arrays.items():
            digest.update(repr((name, array.shape, array.dtype)).encode())
            digest.update(np.ascontiguousarray(array).data)
        self.number = int.from_bytes(digest.digest()[:16])

    def tokens(self) -> list[int]:
        return [~(self.number << _ROW_BITS | row) for row in range(self.given.tokens)]


class ChunkState(NamedTuple):
    """Where a chunk reads and writes its state; see `Chunk`."""

    pages: list[list[int]]
    slot: int | None
    saves: dict[int, int]
    copies: tuple[PageCopy, ...] = ()


class Sequence:
    """A prompt and the tokens generated after it."""

    def __init__(
        self,
        tokens: Iterable[int],
        pictures: Iterable[Picture] = (),
        *,
        salt: bytes = b"",
        adapter: int | None = None,
        system_tokens: int = 0,
        positions: np.ndarray | None = None,
        spans: Iterable[tuple[int, int]] = (),
        second_text: int | None = None,
    ) -> None:
        self.tokens = list(tokens)
        self.salt = salt
        """Only sequences with the same salt share anything in the prefix cache."""
        self.adapter = adapter
        """The number of its LoRA adapter."""
        self.system_tokens = system_tokens
        """The length of the system prompt, which attention sinks keep in the window."""
        self.positions = positions
        """int [prompt tokens, 3]: rope positions, if they are not the tokens' indices. Generated
        tokens continue from the highest, on all axes."""
        self.spans = sorted(spans)
        """Disjoint ranges (start, stop) of tokens with bidirectional attention among themselves."""
        self.second_text = second_text
        """In a pair of texts, the index of the first token whose type is 1."""
        self.pictures = {picture.number: picture for picture in pictures}
        self.computed = 0
        """How many tokens have their state in the KV cache."""
        self.long = False
        """Whether the cached keys are rotated by longrope's long factors."""
        self.page_keys: list[bytes] = []

    def page_key(self, number: int) -> bytes:
        """The prefix cache's key for a full page: a hash of all that its content depends on."""
        while (done := len(self.page_keys)) <= number:
            before = self.page_keys[-1] if done else self._first_key()
            # A token in a span depends on all of the span.
            start, stop = done * PAGE, self.cut_at_or_after((done + 1) * PAGE)
            content = repr((self.tokens[start:stop], self._spans_in(start, stop))).encode()
            positions = self._positions_of(start, stop)
            placed = b"" if positions is None else positions.tobytes()
            self.page_keys.append(_hash(before + content + placed))
        return self.page_keys[number]

    def key_at(self, boundary: int) -> bytes:
        """The key of the page that ends at `boundary`."""
        return self.page_key(boundary // PAGE - 1)

    def use_long_rope(self, long: bool) -> None:
        if long != self.long:
            self.long, self.page_keys = long, []

    def cut_at_or_after(self, index: int) -> int:
        """The first index from `index` on that is not inside a span. Only there may a chunk or a
        reused prefix end."""
        return next((stop for start, stop in self.spans if start < index < stop), index)

    def boundary_before(self, index: int) -> int:
        """The last end of a page, up to `index`, that is not inside a span."""
        index = max(index, 0) // PAGE * PAGE
        for start, stop in reversed(self.spans):
            if start < index < stop:
                index = start // PAGE * PAGE
        return index

    def drop(self, start: int, stop: int) -> None:
        """Remove a range of tokens, and close the gap. `computed` must be 0."""

        def moved(index: int) -> int:
            return index if index <= start else max(start, index - (stop - start))

        if self.positions is not None:
            head, tail = self.positions[:start], self.positions[stop:]
            shift = head.max(initial=-1) + 1 - tail.min() if len(tail) else 0
            self.positions = np.concatenate([head, tail + shift])
        self.spans = [(moved(a), moved(b)) for a, b in self.spans if moved(a) < moved(b)]
        del self.tokens[start:stop], self.page_keys[:]

    def pictures_ahead(self) -> list[Picture]:
        """The pictures that have tokens yet to be computed, in order."""
        ahead = self.tokens[self.computed :] if self.pictures else ()
        numbers = dict.fromkeys(~token >> _ROW_BITS for token in ahead if token < 0)
        return [self.pictures[number] for number in numbers]

    def chunk(self, start: int, tokens: list[int], state: ChunkState) -> Chunk:
        """Build the runner's `Chunk` for `tokens` at `start`. Their pictures must be embedded."""
        embedded = []
        if self.pictures:
            # A picture's tokens count down, so index plus token is constant along its rows.
            for _, group in itertools.groupby(enumerate(tokens), key=sum):
                offset, token = (run := list(group))[0]
                if token < 0:
                    number, row = divmod(~token, 1 << _ROW_BITS)
                    embeddings = self.pictures[number].embeddings
                    assert embeddings is not None
                    embedded.append((offset, embeddings[row : row + len(run)]))
            tokens = [max(token, 0) for token in tokens]
        stop = start + len(tokens)
        return Chunk(
            tokens,
            start,
            len(self.tokens),
            state.pages,
            embedded,
            state.slot,
            state.saves,
            positions=self._positions_of(start, stop),
            spans=self._spans_in(start, stop),
            second_text=self.second_text,
            adapter=self.adapter,
        )

    def _first_key(self) -> bytes:
        return _hash(repr((self.long, self.adapter, self.salt, self.second_text)).encode())

    def _spans_in(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [span for span in self.spans if span[0] < stop and start < span[1]]

    def _positions_of(self, start: int, stop: int) -> np.ndarray | None:
        if (given := self.positions) is None:
            return None
        later = np.arange(max(start, len(given)), stop) - len(given) + given.max(initial=-1) + 1
        return np.concatenate([given[start:stop], later[:, None].repeat(3, 1)], dtype=np.int64)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
