"""One reply, token by token: choosing, scoring, turning into text, and stopping."""

import time
from collections.abc import Collection

import attrs
import numpy as np

from modelbay.engine.job import Job, Scored
from modelbay.engine.sampling import Sampler, Sampling, log_softmax, most_likely
from modelbay.engine.sequence import Sequence
from modelbay.text.stream import TextStream


@attrs.frozen(kw_only=True)
class Rules:
    """What a request asks of each of its replies."""

    sampling: Sampling
    max_tokens: int | None
    stop_strings: list[str]
    stop_tokens: Collection[int]
    top_logprobs: int | None = None
    """`None` if no log-probabilities are wanted."""
    score_prompt: bool = False


class Generation(Job):
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        rules: Rules,
        sampler: Sampler,
        text: TextStream,
        context: int,
    ) -> None:
        super().__init__(index, sequence)
        self._rules, self._sampler, self._text = rules, sampler, text
        room = context - self.prompt_tokens
        self._limit = room if rules.max_tokens is None else min(rules.max_tokens, room)
        self._held_scores: list[Scored] = []
        self.prompt_scores: list[Scored] = []
        """From the prompt's second token on. Complete by the first update."""

    @property
    def first_wanted(self) -> int:
        if self._rules.score_prompt and not self.generated:
            return len(self.prompt_scores)
        return len(self.sequence.tokens) - 1

    def read(self, position: int, row: np.ndarray) -> None:
        logprobs = None if self._rules.top_logprobs is None else log_softmax(row)
        if position + 1 < len(self.sequence.tokens):
            assert logprobs is not None
            self.prompt_scores.append(self._score(self.sequence.tokens[position + 1], logprobs))
            return
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self._limit == 0:
            self._finish("length")
        else:
            self._append(self._sampler.choose(row), logprobs)

    def _append(self, token: int, logprobs: np.ndarray | None) -> None:
        self.sequence.tokens.append(token)
        self._sampler.record(token)
        self._update.tokens.append(token)
        self.generated += 1
        reason = "stop" if token in self._rules.stop_tokens else None
        if reason is None:
            if logprobs is not None:
                self._held_scores.append(self._score(token, logprobs))
            self._update.text += self._text.add(token)
            reason = (
                "stop"
                if self._text.stopped
                else "length"
                if self.generated >= self._limit
                else None
            )
        if reason is not None:
            self._update.text += self._text.finish()
            self._finish(reason)
        # A token's score shows its text, so it waits as the text does.
        everything = self.finished and not self._text.stopped
        while self._held_scores and (
            everything or self._held_scores[0].offset < self._text.released
        ):
            self._update.scores.append(self._held_scores.pop(0))

    def _score(self, token: int, logprobs: np.ndarray) -> Scored:
        top = most_likely(logprobs, self._rules.top_logprobs or 0)
        return Scored(token, float(logprobs[token]), top, self._text.length)
