"""What all tokenizer formats share: a text is split at its added tokens before it is encoded.

The text between two added tokens is called a stretch here. Each stretch is encoded on its own.
"""

import abc
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import attrs

from modelbay.errors import RequestError, describe
from modelbay.json_types import JsonObject
from modelbay.text.names import NameMatcher
from modelbay.text.settings import AddedToken


class AddedTokenSplitter:
    """Splits a text at added tokens, and applies their `lstrip` and `rstrip` flags."""

    def __init__(self, tokens: Iterable[AddedToken]) -> None:
        self.by_name = {token.name: token for token in tokens}
        self.names = NameMatcher(self.by_name)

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
    """The special tokens that join a pair of texts for a cross-encoder, such as [CLS] and [SEP]."""

    before: list[int]
    between: list[int]
    after: list[int]
    typed_from: int | None
    """How many tokens of `between` still have the token type 0. `None` if all tokens have it."""

    def __len__(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: list[int], second: list[int]) -> tuple[list[int], int | None]:
        """The whole sequence, and the index of its first token with the token type 1."""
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
        """`ids` with the special tokens that surround a whole text, such as BOS and EOS."""

    @abc.abstractmethod
    def spell(self, token: int) -> list[int]:
        """Ordinary tokens that spell a control token's name.

        This is for a name that the vocabulary also holds as one piece, so that encoding it as plain
        text would give the control token again.
        """

    def pair_frame(self) -> PairFrame:
        raise RequestError(
            "This model's tokenizer does not say how a pair of texts is joined. Give it the "
            "publisher's tokenizer.json."
        )

    def as_json(self) -> JsonObject | None:
        """This vocabulary as a tokenizer.json, or `None` if it cannot be written as one."""
        return None

    def piece_name(self, token: int) -> str | None:
        """The piece that encodes to this token inside a stretch, if there is one.

        An added token can give the same id another name, which hides this one.
        """
        return None

    def encode_split(self, text: str, *, literal: bool) -> list[int]:
        """Encode a text stretch by stretch. With `literal`, special tokens' names stay text."""
        ids: list[int] = []
        for index, part in enumerate((self._ordinary if literal else self.splitter).split(text)):
            ids += self.encode_stretch(part, index == 0) if isinstance(part, str) else [part]
        return ids

    @functools.cached_property
    def splitter(self) -> AddedTokenSplitter:
        return AddedTokenSplitter(self.added)

    @functools.cached_property
    def _ordinary(self) -> AddedTokenSplitter:
        return AddedTokenSplitter(token for token in self.added if not token.special)


def frame_like(framed: list[int], bare: list[int], ids: list[int]) -> list[int]:
    """Surround `ids` with the tokens that `framed` has around `bare`, but add no second BOS."""
    at = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
    before, after = framed[:at], framed[at + len(bare) :]
    return [*([] if ids[:at] == before else before), *ids, *after]


@contextlib.contextmanager
def library_errors() -> Iterator[None]:
    """Turn any failure of a tokenizer library into a `RequestError`."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust library's panic is no Exception.
        raise RequestError(
            f"The model's tokenizer cannot encode this text ({describe(error)})."
        ) from error
