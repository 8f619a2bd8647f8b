"""A run of tokens, and how much of it is in the KV cache."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping

import attrs
import numpy as np

from modelbay.runtime.runner import Chunk
from modelbay.target import PAGE

_ROW_BITS = 24


@attrs.define(eq=False)
class Picture:
    """Its tokens are negative numbers made from its content, so the prefix cache tells pictures
    apart as it does words."""

    arrays: Mapping[str, np.ndarray]
    count: int
    embeddings: np.ndarray | None = None
    number: int = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        digest = hashlib.sha256()
        for name, array in self.arrays.items():
            digest.update(repr((name, array.shape, array.dtype)).encode())
            digest.update(np.ascontiguousarray(array).data)
        self.number = int.from_bytes(digest.digest()[:16])

    def tokens(self) -> list[int]:
        return [~(self.number << _ROW_BITS | row) for row in range(self.count)]


class Sequence:
    def __init__(
        self,
        tokens: Iterable[int],
        pictures: Iterable[Picture] = (),
        *,
        salt: bytes = b"",
        kept: int = 0,
    ) -> None:
        self.tokens = list(tokens)
        self.salt = salt
        """Only sequences with the same salt share anything in the prefix cache."""
        self.kept = kept
        """With attention sinks, so many first tokens (the system prompt) stay in the window."""
        self.pictures = {picture.number: picture for picture in pictures}
        self.computed = 0
        """How many tokens have their keys and values in `pages`."""
        self.pages: list[int] = []
        self.long = False
        """Whether those keys were rotated by longrope's long factors."""
        self.page_keys: list[bytes] = []
        """For each full page so far, a hash of everything that its content depends on."""

    def next_page_key(self) -> bytes:
        start = len(self.page_keys) * PAGE
        root = hashlib.sha256(bytes([self.long]) + self.salt).digest()
        before = self.page_keys[-1] if self.page_keys else root
        return hashlib.sha256(before + repr(self.tokens[start : start + PAGE]).encode()).digest()

    def chunk(self, tokens: list[int], embed: Callable[[Picture], np.ndarray]) -> Chunk:
        """`tokens`, which follow the computed ones, as the runner takes them."""
        embedded = []
        if self.pictures:
            # Within one picture's rows the token falls by one at each step.
            for _, group in itertools.groupby(enumerate(tokens), key=sum):
                offset, token = (run := list(group))[0]
                if token < 0:
                    number, row = divmod(~token, 1 << _ROW_BITS)
                    embedded.append((offset, embed(self.pictures[number])[row : row + len(run)]))
            tokens = [max(token, 0) for token in tokens]
        return Chunk(tokens, self.computed, len(self.tokens), self.pages, embedded)
