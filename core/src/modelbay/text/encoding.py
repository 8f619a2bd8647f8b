"""Encodes prompts. Escaped control tokens stay text, and a prompt that cannot fit fails early."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Collection, Iterator, Sequence

import attrs

from modelbay.errors import RequestError
from modelbay.plugin import Vocabulary
from modelbay.text.added import StretchEncoder, frame_like
from modelbay.text.escaping import ControlTokens, too_many_characters, unmarked
from modelbay.text.messages import check_text
from modelbay.text.settings import AddedToken

MIN_CHARACTERS = 1 << 23
CHARACTERS_PER_TOKEN = 16
_SLICE = 1 << 15
_TOKENS_PER_CUT = 64
_MARGIN = 1.25
_AFFORDABLE = 2
"""A text of up to this many times the limit's tokens is cheap enough to encode whole."""


@attrs.frozen
class PromptLimit:
    """The most tokens that a prompt may have, and the request field to blame if it has more."""

    tokens: int
    param: str

    @property
    def characters(self) -> int:
        return max(MIN_CHARACTERS, CHARACTERS_PER_TOKEN * self.tokens)

    def exceeded(self) -> RequestError:
        return RequestError(
            f"The prompt has more than {self.tokens:,} tokens, which is the most that fits. "
            "Shorten it, or choose a larger context_window_size if the model allows it.",
            param=self.param,
            code="context_length_exceeded",
        )


_rules: contextvars.ContextVar[tuple[ControlTokens | None, PromptLimit | None]] = (
    contextvars.ContextVar("rules", default=(None, None))
)


@contextlib.contextmanager
def encoding(controls: ControlTokens | None, limit: PromptLimit | None) -> Iterator[None]:
    """Set the control tokens and the length limit for encoding one prompt.

    They are kept in a context variable, so they also apply when a plugin encodes the prompt's
    parts.
    """
    previous = _rules.set((controls, limit))
    try:
        yield
    finally:
        _rules.reset(previous)


def is_escaped() -> bool:
    """Whether the prompt that is being encoded is made of escaped messages."""
    return _rules.get()[0] is not None


class PromptVocabulary:
    """A `modelbay.plugin.Vocabulary` that applies the rules of the current `encoding` block.

    Outside such a block it behaves like `inner`.
    """

    def __init__(self, inner: Vocabulary) -> None:
        self.inner = inner

    @property
    def size(self) -> int:
        return self.inner.size

    @property
    def special_ids(self) -> Collection[int]:
        return self.inner.special_ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self.inner.token_bytes(token)

    def token_id(self, name: str) -> int | None:
        return self.inner.token_id(name)

    def __getattr__(self, name: str) -> object:
        """Forward the extra members that a plugin's vocabulary has for the plugin's chat format."""
        return getattr(self.inner, name)

    @functools.cached_property
    def stretches(self) -> StretchEncoder:
        return self.inner if isinstance(self.inner, StretchEncoder) else _PluginEncoder(self.inner)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        controls, limit = _rules.get()
        plain = check_text(unmarked(text), "The text")
        if limit:
            self._check_fits(plain, limit)
        if controls is None:
            return self.inner.encode(plain, add_special_tokens=add_special_tokens, literal=literal)
        if literal:
            ids = self._spelt_out(self.inner.encode(plain, literal=True), controls)
        else:
            # The tokenizer's own result stands unless it has a control token that the format did
            # not write: an escaped name, or a look-alike that was normalized into one.
            written = collections.Counter(controls.by_name[m[0]] for m in controls.names.find(text))
            ids = self.inner.encode(plain)
            if collections.Counter(t for t in ids if t in controls.ids) - written:
                ids = self._encode_escaped(text, controls)
            elif add_special_tokens:
                return self.inner.encode(plain, add_special_tokens=True)
        return self.stretches.framed(ids) if add_special_tokens else ids

    def _encode_escaped(self, text: str, controls: ControlTokens) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(controls.splitter.split(text)):
            if isinstance(part, int):
                ids.append(part)
            else:
                stretch = self.stretches.encode_stretch(unmarked(part), first=index == 0)
                ids += self._spelt_out(stretch, controls)
        return ids

    def _spelt_out(self, ids: list[int], controls: ControlTokens) -> list[int]:
        """`ids` with each control token replaced by ordinary tokens that spell its name."""
        spelt = {token: self.stretches.spell(token) for token in controls.ids.intersection(ids)}
        return [each for token in ids for each in spelt.get(token, (token,))]

    def _check_fits(self, text: str, limit: PromptLimit) -> None:
        """Counts a long text's tokens slice by slice, and stops as soon as they are too many.

        Encoding it whole takes some 200 bytes a character. A cut changes only the tokens next to
        it, and the margins are far wider than that, so a text that fits always passes. A byte is
        one token at most, so the count also stops when the rest is too short to matter.
        """
        if len(text) > limit.characters:
            raise too_many_characters(limit.characters, limit.param)
        count, left, slices = 0, len(text.encode()), self._slices(text)
        while count + left > max(_SLICE, _AFFORDABLE * limit.tokens):
            tokens, size = next(slices, (0, left))
            count, left = count + tokens, left - size
            if count > _MARGIN * limit.tokens + _TOKENS_PER_CUT:
                raise limit.exceeded()

    def _slices(self, text: str) -> Iterator[tuple[int, int]]:
        """For each slice of the text: a lower bound on its tokens, and its size in bytes."""
        for part in self.stretches.splitter.split(text):
            if isinstance(part, int):
                yield 1, 1
                continue
            for start in range(0, len(part), _SLICE):
                ids = self.stretches.encode_stretch(
                    cut := part[start : start + _SLICE], first=False
                )
                yield max(len(ids) - (_TOKENS_PER_CUT if start else 1), 0), len(cut.encode())


class _PluginEncoder(StretchEncoder):
    """A `StretchEncoder` over a plugin's own vocabulary, which uses only its public methods."""

    def __init__(self, inner: Vocabulary) -> None:
        self._inner = inner
        names = {t: inner.token_bytes(t).decode(errors="replace") for t in inner.special_ids}
        self.added = [AddedToken(name, token) for token, name in names.items() if name]

    def encode_stretch(self, text: str, first: bool) -> list[int]:
        return self._inner.encode(text, literal=True)

    def framed(self, ids: list[int]) -> list[int]:
        return frame_like(
            self._inner.encode("a", add_special_tokens=True), self._inner.encode("a"), ids
        )

    def spell(self, token: int) -> list[int]:
        name = self._inner.token_bytes(token).decode(errors="replace")
        return [*self.encode_stretch(name[:1], False), *self.encode_stretch(name[1:], False)]
