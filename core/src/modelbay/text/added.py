"""What every tokenizer format shares: a text is cut at its added tokens before it is encoded."""

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from modelbay.errors import RequestError, describe
from modelbay.text.names import Names
from modelbay.text.settings import AddedToken


class Splitter:
    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self.by_name = {token.name: token for token in tokens}
        self.names = Names(self.by_name)

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens' ids and the stretches of text between them, none of which is empty."""
        at, strips = 0, False
        for found in self.names.find(text):
            token, before = self.by_name[found[0]], text[at : found.start()]
            before = before.lstrip() if strips else before
            if before := before.rstrip() if token.lstrip else before:
                yield before
            yield token.id
            at, strips = found.end(), token.rstrip
        if rest := text[at:].lstrip() if strips else text[at:]:
            yield rest


@attrs.frozen
class PairFrame:
    """The tokens around a pair of texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    typed_from: int | None
    """How many of `between` are still of the type 0. `None` if no token is of another."""

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> tuple[list[int], int | None]:
        """All tokens, and the index of the first whose type is 1."""
        start = None if self.typed_from is None else len(self.before + first) + self.typed_from
        return self.before + first + self.between + second + self.after, start


class StretchEncoder(abc.ABC):
    """A vocabulary that can encode a stretch of text without looking for added tokens in it."""

    added: Sequence[AddedToken]

    @abc.abstractmethod
    def encode_stretch(self, text: str, first: bool) -> list[int]:
        """`first` says that the stretch begins the whole text."""

    @abc.abstractmethod
    def framed(self, ids: list[int]) -> list[int]:
        """With the tokens that surround a whole text."""

    @abc.abstractmethod
    def spell(self, token: int) -> list[int]:
        """Other tokens with this one's text, for when the vocabulary holds that as one piece."""

    def pair_frame(self) -> PairFrame:
        raise RequestError(
            "This model's tokenizer does not say how a pair of texts is joined. Give it the "
            "publisher's tokenizer.json."
        )

    def as_json(self) -> dict[str, Any] | None:
        """As a tokenizer.json, if it can be written as one."""
        return None

    def piece_name(self, token: int) -> str | None:
        """The text that becomes this token inside a stretch, if an added name hides it."""
        return None

    def encode_split(self, text: str, *, literal: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate((self._ordinary if literal else self.splitter).split(text)):
            ids += self.encode_stretch(part, index == 0) if isinstance(part, str) else [part]
        return ids

    @functools.cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.added)

    @functools.cached_property
    def _ordinary(self) -> Splitter:
        return Splitter(token for token in self.added if not token.special)


def frame_like(framed: list[int], bare: list[int], ids: list[int]) -> list[int]:
    """`ids` inside the tokens that `framed` has around `bare`, without a second BOS token."""
    at = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    before, after = framed[:at], framed[at + len(bare) :]
    return [*([] if ids[:at] == before else before), *ids, *after]


@contextlib.contextmanager
def library_errors() -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust library's panic is no Exception.
        raise RequestError(
            f"The model's tokenizer cannot encode this text ({describe(error)})."
        ) from error
