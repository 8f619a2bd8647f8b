"""Tokens that a checkpoint's generation config forbids or favours, given those before them."""

import array
import functools
from collections.abc import Collection, Iterable, Mapping

import attrs
import numpy as np


@attrs.frozen(kw_only=True)
class Bans:
    """The fields are named as in transformers. An id that the model lacks has no effect."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0

    def __bool__(self) -> bool:
        return any(attrs.astuple(self, recurse=False))

    @functools.cached_property
    def bad_endings(self) -> "_Endings":
        return _Endings((word, -np.inf) for word in self.bad_words_ids)

    @functools.cached_property
    def biased_endings(self) -> "_Endings":
        return _Endings(self.sequence_bias)


class _Endings:
    """An index of token sequences with values: maps each prefix to its last token and value."""

    def __init__(self, sequences: Iterable[tuple[tuple[int, ...], float]]) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}
        for (*before, last), value in sequences:
            self._after.setdefault(tuple(before), {})[last] = value
        self._lengths = {len(before) for before in self._after}

    def after(self, tokens: "array.array[int]") -> list[Mapping[int, float]]:
        ends = (tuple(tokens[len(tokens) - n :]) for n in self._lengths if n <= len(tokens))
        return [self._after[end] for end in ends if end in self._after]


class BanTracker:
    """Follows one sequence's tokens, and applies `Bans` to the logits of the next."""

    def __init__(self, bans: Bans, prompt: Collection[int], stop_tokens: Iterable[int]) -> None:
        self._bans, self._stops, self._start = bans, set(stop_tokens), len(prompt)
        # A picture's tokens are negative, and too large for the array.
        self._tokens = array.array("i", (max(token, -1) for token in prompt))

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def add_bias(self, logits: np.ndarray) -> None:
        for biases in self._bans.biased_endings.after(self._tokens):
            for token, bias in biases.items():
                if token < len(logits):
                    logits[token] += bias

    def ban(self, logits: np.ndarray) -> None:
        tokens = np.array(self._banned(), np.intp)
        tokens = tokens[(tokens >= 0) & (tokens < len(logits))]
        before = logits[tokens]
        logits[tokens] = -np.inf
        if logits.max() == -np.inf:  # The request's grammar allows nothing else, and it wins.
            logits[tokens] = before

    def _banned(self) -> list[int]:
        bans, generated = self._bans, len(self._tokens) - self._start
        banned = [*bans.suppress_tokens, *self._repeats(bans.no_repeat_ngram_size)]
        for words in bans.bad_endings.after(self._tokens):
            banned += words
        if not generated:
            banned += bans.begin_suppress_tokens
        if generated < (bans.min_new_tokens or bans.min_length - self._start):
            banned += (token for token in self._stops if token < 2**31)
        return banned

    def _repeats(self, size: int) -> list[int]:
        """The tokens that would complete an n-gram that is there already."""
        if not 0 < size <= len(self._tokens):
            return []
        tokens = np.array(self._tokens)
        starts = np.arange(len(tokens) - size + 1)
        for offset, token in enumerate(tokens[len(tokens) - size + 1 :]):
            starts = starts[tokens[starts + offset] == token]
        return np.unique(tokens[starts + size - 1]).tolist()
