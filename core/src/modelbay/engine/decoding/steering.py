"""A reply's way to its answer: the budget for thinking, and the point at which a grammar binds."""

import collections
import math
from collections.abc import Collection

import attrs
import numpy as np

from modelbay.engine.decoding.reply import ReplyState
from modelbay.plugin import Vocabulary
from modelbay.text.reply.format import words

_BLANK_TOKENS = 2
"""So many may stand around the thinking, as formats put line breaks there."""


@attrs.frozen(kw_only=True)
class Course:
    """The marks on that way."""

    vocabulary: Vocabulary
    opening: str
    """With which the model may begin to think; empty if it may not."""
    closing: str
    lead: str = ""
    """What must stand before the answer."""
    lead_after_thinking: str = ""
    budget: float = math.inf


class Steering:
    def __init__(
        self, course: Course, reply: ReplyState, stop_tokens: Collection[int], has_grammar: bool
    ) -> None:
        self._course, self._reply, self._stop_tokens = course, reply, stop_tokens
        self._has_grammar = self._leading = has_grammar
        self._opening, self._lead = course.opening.encode(), course.lead.encode()
        self._written, self._blanks, self._thought = b"", 0, 0
        self._cut_short = False
        self._forced: collections.deque[int] = collections.deque()

    @property
    def bans_opening(self) -> bool:
        """Once the thinking was cut short, a model might begin it again and again."""
        return self._cut_short and self._reply.place == "thought"

    def mask(self, logits: np.ndarray) -> None:
        if self.bans_opening and not self._course.lead:  # A lead begins with the same token.
            token = self._course.vocabulary.token_id(words(self._course.opening)[0])
            if token is not None and token < len(logits):
                logits[token] = -np.inf

    def instead_of(self, token: int) -> int | None:
        """What is written when the model has chosen freely; `None` if the grammar must choose."""
        if not self._forced and self._reply.place == "thinking":
            self._opening, self._lead = b"", self._course.lead_after_thinking.encode()
            self._written, self._blanks = b"", 0
            self._thought += 1
            # A model that would end in its thinking still owes the answer that a grammar is for.
            gives_up = self._has_grammar and token in self._stop_tokens
            if self._thought <= self._course.budget and not gives_up:
                return token
            self._leading = self._cut_short = True
            self._force(self._course.closing.encode())
        elif not self._forced and self._leading:
            if self._is_on_the_way(token):
                return token
            mark = self._lead if self._lead.startswith(self._written) else self._opening
            self._force(mark[len(self._written) :])
            self._written = mark
        if self._forced:
            return self._forced.popleft()
        self._leading = False
        return None if self._has_grammar else token

    def _is_on_the_way(self, token: int) -> bool:
        data = self._course.vocabulary.token_bytes(token)
        written = (self._written + data).lstrip()
        if not written:
            self._blanks += 1
            return (
                self._blanks <= _BLANK_TOKENS and not self._lead and token not in self._stop_tokens
            )
        opens = self._opening and (
            self._opening.startswith(written) or written.startswith(self._opening)
        )
        if not (data and (opens or self._lead.startswith(written))):
            return False
        # Where the mark's first tag is a token, its first letters are only the answer's.
        first = words((self._opening or self._lead).decode())[0]
        if self._course.vocabulary.token_id(first) is not None and len(written) < len(
            first.encode()
        ):
            return False
        self._written = written
        return True

    def _force(self, data: bytes) -> None:
        if text := data.decode(errors="ignore"):
            self._forced += self._course.vocabulary.encode(text)
