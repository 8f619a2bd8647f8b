"""Controls a reply up to its answer: enforces the thinking budget, and delays the grammar."""

import collections
import math
from collections.abc import Collection

import attrs
import numpy as np

from modelbay.engine.decoding.reply import ReplyState
from modelbay.plugin import Vocabulary
from modelbay.text.reply.format import words

_BLANK_TOKENS = 2
"""How many whitespace tokens may precede or follow the thinking. Formats put line breaks there."""


@attrs.frozen(kw_only=True)
class ThinkingRules:
    """The markers around a reply's thinking, and its budget in tokens."""

    vocabulary: Vocabulary
    opening: str
    """The marker with which the model may begin to think; empty if it may not."""
    closing: str
    lead: str = ""
    """The text that must precede the answer, such as a channel's header."""
    lead_after_thinking: str = ""
    budget: float = math.inf


class ThinkingController:
    """Lets a model think freely, and forces the markers that end the thinking or lead to the
    answer. A grammar applies only after them."""

    def __init__(
        self,
        rules: ThinkingRules,
        reply: ReplyState,
        stop_tokens: Collection[int],
        has_grammar: bool,
    ) -> None:
        self._rules, self._reply, self._stop_tokens = rules, reply, stop_tokens
        self._has_grammar = self._leading = has_grammar
        self._opening, self._lead = rules.opening.encode(), rules.lead.encode()
        self._written, self._blanks, self._thinking_tokens = b"", 0, 0
        self._cut_short = False
        self._forced: collections.deque[int] = collections.deque()

    @property
    def bans_opening(self) -> bool:
        """Whether the opening marker is banned. Once its thinking was cut short, a model might
        begin it again and again."""
        return self._cut_short and self._reply.place == "thought"

    def mask(self, logits: np.ndarray) -> None:
        if self.bans_opening and not self._rules.lead:  # A lead begins with the same token.
            token = self._rules.vocabulary.token_id(words(self._rules.opening)[0])
            if token is not None and token < len(logits):
                logits[token] = -np.inf

    def instead_of(self, token: int) -> int | None:
        """The token to write when the model has freely sampled `token`: that one, or a forced one.
        `None` means that the answer begins here, and must be sampled under the grammar."""
        if not self._forced and self._reply.place == "thinking":
            self._opening, self._lead = b"", self._rules.lead_after_thinking.encode()
            self._written, self._blanks = b"", 0
            self._thinking_tokens += 1
            # With a grammar, a stop token ends only the thinking: the answer must still follow.
            gives_up = self._has_grammar and token in self._stop_tokens
            if self._thinking_tokens <= self._rules.budget and not gives_up:
                return token
            self._leading = self._cut_short = True
            self._force(self._rules.closing.encode())
        elif not self._forced and self._leading:
            if self._continues_marker(token):
                return token
            mark = self._lead if self._lead.startswith(self._written) else self._opening
            self._force(mark[len(self._written) :])
            self._written = mark
        if self._forced:
            return self._forced.popleft()
        self._leading = False
        return None if self._has_grammar else token

    def _continues_marker(self, token: int) -> bool:
        """Whether the token is allowed whitespace, or continues the opening marker or the lead."""
        data = self._rules.vocabulary.token_bytes(token)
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
        # If the marker's first tag is a single token, a part of that tag is the answer's text.
        first = words((self._opening or self._lead).decode())[0]
        is_one_token = self._rules.vocabulary.token_id(first) is not None
        if is_one_token and len(written) < len(first.encode()):
            return False
        self._written = written
        return True

    def _force(self, data: bytes) -> None:
        if text := data.decode(errors="ignore"):
            self._forced += self._rules.vocabulary.encode(text)
