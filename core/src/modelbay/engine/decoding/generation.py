"""One reply, token by token: choosing, scoring, turning into text, and stopping."""

import math
import time
from collections.abc import Collection

import attrs
import numpy as np

from modelbay.engine.batching.job import Job, Scored
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.decoding.grammar import Grammar
from modelbay.engine.decoding.sampling import Sampler, Sampling, log_softmax, most_likely
from modelbay.runtime.step import Draw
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
    constraint: Grammar | None = None
    jump_forward: bool = True


class Generation(Job):
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        rules: Rules,
        sampler: Sampler,
        text: TextStream,
        context: float,
    ) -> None:
        super().__init__(index, sequence)
        self._rules, self._sampler, self._text = rules, sampler, text
        self._constraint = rules.constraint.new_reply() if rules.constraint else None
        self._chosen: tuple[int, np.ndarray | None] | None = None
        """A token and its row's scores, while the grammar works out what follows it."""
        asked = math.inf if rules.max_tokens is None else rules.max_tokens
        self._limit = min(asked, context - self.prompt_tokens)
        self._held_scores: list[Scored] = []
        self.prompt_scores: list[Scored] = []
        """From the prompt's second token on. Complete by the first update."""

    @property
    def room(self) -> float:
        return self._limit - self.generated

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
        if self._chosen or not self._goes_on():
            return
        if self._constraint is None:
            self._append(self._sampler.choose(row), logprobs)
            return
        self._constraint.mask(row)
        self._chosen = (token := self._sampler.choose(row)), logprobs
        # Forced text goes through the model in one pass, unless each token's score is wanted.
        self._constraint.consume(token, jump=self._rules.jump_forward and logprobs is None)
        self.resume()

    def resume(self) -> None:
        if not (self._chosen and self._constraint):
            return
        try:
            if (forced := self._constraint.poll()) is None:
                return
            (token, logprobs), self._chosen = self._chosen, None
            for number, each in enumerate([token, *forced]):
                if not self.finished:
                    last = self._constraint.complete and number == len(forced)
                    self._append(each, logprobs, last)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        super().fail(error)
        if self._constraint:
            self._constraint.close()

    def _finish(self, reason: str) -> None:
        super()._finish(reason)
        if self._constraint:
            self._constraint.close()

    def plan(self, position: int) -> Draw | None:
        if self._constraint or self._rules.top_logprobs is not None:
            return None
        return self._sampler.plan(position - self.first_wanted)

    def read_token(self, token: int) -> None:
        if self._goes_on():
            self._append(self._sampler.accept(token), None)

    def _goes_on(self) -> bool:
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.room == 0:
            self._finish("length")
        return not self.finished

    def _append(self, token: int, logprobs: np.ndarray | None, last: bool = False) -> None:
        self.sequence.tokens.append(token)
        self._sampler.record(token)
        self._update.tokens.append(token)
        self.generated += 1
        ends = token in self._rules.stop_tokens
        if not ends:
            if logprobs is not None:
                self._held_scores.append(self._score(token, logprobs))
            self._update.text += self._text.add(token)
        ends = ends or self._text.stopped or last
        if ends or self.room <= 0:
            self._update.text += self._text.finish()
            self._finish("stop" if ends else "length")
        # A token's score shows its text, so it waits as the text does.
        shown = math.inf if self.finished and not self._text.stopped else self._text.released
        while self._held_scores and self._held_scores[0].offset < shown:
            self._update.scores.append(self._held_scores.pop(0))

    def _score(self, token: int, logprobs: np.ndarray) -> Scored:
        top = most_likely(logprobs, self._rules.top_logprobs or 0)
        return Scored(token, float(logprobs[token]), top, self._text.length)
