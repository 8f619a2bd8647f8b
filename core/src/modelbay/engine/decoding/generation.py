"""The job that generates one reply: sampling, log-probabilities, detokenizing and stopping."""

import math
import time
from collections.abc import Collection

import attrs
import numpy as np

from modelbay.engine.batching.job import Job, TokenScore
from modelbay.engine.batching.sequence import Sequence
from modelbay.engine.decoding.grammar import Constraint, Grammar
from modelbay.engine.decoding.reply import ReplyState
from modelbay.engine.decoding.sampling import Sampler, Sampling, log_softmax, most_likely
from modelbay.engine.decoding.structure import SchemaChecks
from modelbay.engine.decoding.thinking import ThinkingController, ThinkingRules
from modelbay.runtime.step import Draw
from modelbay.text.reply.events import Event


@attrs.frozen(kw_only=True)
class GenerationParams:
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
    checks: SchemaChecks = attrs.field(factory=SchemaChecks)
    thinking: ThinkingRules | None = None
    """Set for a model that may think before it answers."""
    verbatim: bool = False
    """Whether all that the grammar produces is the answer's text, even if it looks like markup."""


class Generation(Job):
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        params: GenerationParams,
        sampler: Sampler,
        reply: ReplyState,
        context: float,
    ) -> None:
        super().__init__(index, sequence)
        self._params, self._sampler, self.reply = params, sampler, reply
        self._constraint = params.constraint.new_reply() if params.constraint else None
        self._thinking: ThinkingController | None = None
        """Controls the reply until the grammar takes over."""
        if params.thinking:
            self._thinking = ThinkingController(
                params.thinking, reply, params.stop_tokens, bool(self._constraint)
            )
        else:
            self._begin_answer()
        self._events: list[Event] = []
        self._checking = False
        self.stop_reason: str | int | None = None
        """The stop string or token that ended the reply."""
        self._chosen: tuple[int, np.ndarray | None] | None = None
        """A sampled token and its row's log-probabilities, until the matcher has consumed it."""
        asked = math.inf if params.max_tokens is None else params.max_tokens
        self._limit = min(asked, context - self.prompt_tokens)
        self._held_scores: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        """The prompt's scores from its second token on, complete by the first update."""

    @property
    def remaining_tokens(self) -> float:
        return self._limit - self.generated

    @property
    def first_wanted(self) -> int:
        if self._params.score_prompt and not self.generated:
            return len(self.prompt_scores)
        return len(self.sequence.tokens) - 1

    def read(self, position: int, row: np.ndarray) -> None:
        logprobs = None if self._params.top_logprobs is None else log_softmax(row)
        if position + 1 < len(self.sequence.tokens):
            assert logprobs is not None
            self.prompt_scores.append(self._score(self.sequence.tokens[position + 1], logprobs))
            return
        if self._chosen or self._checking or not self._goes_on():
            return
        if self._thinking:
            self._thinking.mask(row)
        if self._constraint is None:
            self._append(self._controlled(self._sampler.choose(row)), logprobs)
            return
        if self._thinking:
            if (free := self._thinking.instead_of(self._sampler.choose(row.copy()))) is not None:
                self._append(free, logprobs)
                return
            self._begin_answer()
        self._constraint.mask(row)
        self._follow(self._constraint, self._sampler.choose(row), logprobs)

    def _follow(self, constraint: Constraint, token: int, logprobs: np.ndarray | None) -> None:
        """Pass a sampled token to the grammar. `resume` appends it once the matcher answers."""
        self._chosen = token, logprobs
        # Forced text goes through the model in one pass, unless each token's score is wanted.
        constraint.consume(token, jump=self._params.jump_forward and logprobs is None)
        self.resume()

    def resume(self) -> None:
        if not (self._constraint and (self._chosen or self._checking)):
            return
        try:
            if self._chosen and (forced := self._constraint.poll()) is not None:
                (token, logprobs), self._chosen = self._chosen, None
                for number, each in enumerate([token, *forced]):
                    if not (self.finished or self._checking):
                        last = self._constraint.complete and number == len(forced)
                        self._append(each, logprobs, last)
            if self._checking and not self.finished and self._constraint.poll() is not None:
                self._finish("stop")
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

    def plan(self, position: int, guesses: bool) -> Draw | None:
        controlled = self._thinking and (self._constraint or self._thinking.bans_opening)
        if controlled or self._params.top_logprobs is not None or self._chosen or self._checking:
            return None
        if guesses and (self._constraint or self._sampler.depends_on_reply):
            return None
        draw = self._sampler.plan(position - self.first_wanted)
        if draw is None or self._constraint is None:
            return draw
        allowed = self._constraint.allowed()
        return attrs.evolve(draw, allowed=allowed) if allowed.any() else None  # `read` will raise.

    def read_token(self, token: int) -> None:
        if not self._goes_on():
            return
        if self._constraint:
            self._follow(self._constraint, self._sampler.accept(token), None)
        else:
            self._append(self._controlled(self._sampler.accept(token)), None)

    def _controlled(self, token: int) -> int:
        """The sampled token, or the one that the thinking controller forces in its place."""
        instead = self._thinking.instead_of(token) if self._thinking else None
        return token if instead is None else instead

    def _begin_answer(self) -> None:
        self._thinking = None
        if self._params.verbatim:
            self.reply.stop_parsing()

    def _goes_on(self) -> bool:
        """Note the time of the first token, and return whether another token may be added."""
        self.first_token_at = self.first_token_at or time.perf_counter()
        if self.remaining_tokens == 0:
            self._finish("length")
        return not self.finished

    def _append(self, token: int, logprobs: np.ndarray | None, last: bool = False) -> None:
        self.sequence.tokens.append(token)
        self._sampler.record(token)
        self._update.tokens.append(token)
        self.generated += 1
        text, is_stop = self.reply.text, token in self._params.stop_tokens
        if not is_stop:
            if logprobs is not None:
                self._held_scores.append(self._score(token, logprobs))
            self._report(self.reply.add(token))
        ends = is_stop or text.stop is not None or last
        if over := ends or self.remaining_tokens <= 0:
            self._report(self.reply.finish())
            self.stop_reason = token if is_stop else text.stop
            self._end("stop" if ends else "length")
        # A score reveals its token's text, so it is held back for as long as that text is.
        shown = math.inf if over and text.stop is None else text.released
        while self._held_scores and self._held_scores[0].offset < shown:
            self._update.scores.append(self._held_scores.pop(0))

    def _report(self, events: list[Event]) -> None:
        if self._constraint and self._thinking:  # A token may have run past the thinking's end.
            events = [event for event in events if event.kind == "thinking"]
        self._update.events += events
        self._events += events if self._params.checks else ()

    def _end(self, reason: str) -> None:
        """Finish the reply, unless it must first be validated against a schema."""
        pending = self._params.checks.pending(self._events) if reason == "stop" else None
        if pending and self._constraint:
            self._checking = True
            self._constraint.check(pending)
        else:
            self._finish(reason)

    def _score(self, token: int, logprobs: np.ndarray) -> TokenScore:
        top = most_likely(logprobs, self._params.top_logprobs or 0)
        return TokenScore(token, float(logprobs[token]), top, self.reply.text.length)
