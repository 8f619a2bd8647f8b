"""Replies that must fit a grammar. llguidance says which tokens may come next."""

import functools
import json
from collections.abc import Collection, Mapping
from typing import Any

import llguidance
import numpy as np

from modelbay.errors import RequestError
from modelbay.plugin import Vocabulary

# Fixed spacing keeps a model from writing whitespace without end, and lets keys be jumped over.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Mapping[str, Any]) -> str:
    """A JSON schema as the body of a Lark rule."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE})


class Grammars:
    """Compiles grammars for one vocabulary. Building it takes up to a second."""

    def __init__(self, vocabulary: Vocabulary, outputs: int, stop_tokens: Collection[int]) -> None:
        self._stops = [token for token in stop_tokens if token < outputs]
        wrapper = llguidance.TokenizerWrapper(_Tokens(vocabulary, outputs))
        self._tokenizer = llguidance.LLTokenizer(wrapper)
        self.compile = functools.lru_cache(32)(self._compile)

    def _compile(self, kind: Any, text: str, param: str) -> "Constraint":
        limits = llguidance.LLParserLimits(verbose_errors=False)
        try:
            grammar = llguidance.grammar_from(kind, text)
            matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
            matcher.compute_bitmask()
            problem = matcher.get_error()
        except ValueError as error:
            problem = str(error)
        if problem:
            raise RequestError(f"{param} cannot be used: {_brief(problem)}", param=param)
        return Constraint(matcher, self._stops, param)


class Constraint:
    """One reply's place in a grammar."""

    def __init__(self, matcher: Any, stops: list[int], param: str) -> None:
        self._matcher, self._stops, self._param = matcher, stops, param
        self.complete = False
        """Whether nothing more may follow."""

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._stops, self._param)

    def mask(self, logits: np.ndarray) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[self._stops] = self._matcher.is_accepting()
        if not allowed.any():
            raise RequestError(f"No token of this model fits {self._param}.", param=self._param)
        logits[~allowed] = -np.inf

    def consume(self, token: int) -> None:
        if token not in self._stops:
            self._matcher.consume_token(token)
            self._check()
        self.complete = token in self._stops or self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The tokens that must come next, whatever the model thinks."""
        return [] if self.complete else self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = _brief(self._matcher.get_error())
            raise RequestError(f"{self._param} cannot be followed: {problem}", param=self._param)


def _brief(problem: str) -> str:
    return problem.strip().splitlines()[0][:300]


class _Tokens:
    """A vocabulary as llguidance takes one."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, outputs: int) -> None:
        self._vocabulary = vocabulary
        texts = [vocabulary.token_bytes(token) for token in range(min(vocabulary.size, outputs))]
        # One more token stands for the end. `Constraint` puts the model's own in its place.
        texts += [b""] * (outputs + 1 - len(texts))
        special = {*vocabulary.special_ids, *(i for i, text in enumerate(texts) if not text)}
        self.special_token_ids = sorted(token for token in special if token <= outputs)
        self.tokens = [text or b"<unused%d>" % token for token, text in enumerate(texts)]
        self.eos_token_id = outputs
        self._by_text = {text: i for i, text in enumerate(texts) if i not in special}

    def __call__(self, data: bytes) -> list[int]:
        """Tokens for exactly these bytes, as they would be cut in the middle of a text."""
        text = data.decode(errors="ignore")
        for before in ("", "\n"):  # After a line break no word-start mark is added.
            ids, length = self._vocabulary.encode(before + text, literal=True), 0
            if any(token >= self.eos_token_id for token in ids):
                break
            start = len(ids)
            while start and length < len(data):
                start -= 1
                length += len(self.tokens[ids[start]])
            if b"".join(self.tokens[token] for token in ids[start:]) == data:
                return ids[start:]
        return self._longest_first(data)

    def _longest_first(self, data: bytes) -> list[int]:
        ids, at = [], 0
        while at < len(data):
            pieces = (data[at:end] for end in range(min(len(data), at + 32), at, -1))
            if (piece := next((each for each in pieces if each in self._by_text), None)) is None:
                break
            ids.append(self._by_text[piece])
            at += len(piece)
        return ids
