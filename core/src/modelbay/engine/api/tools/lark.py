"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from modelbay.engine.decoding.structure import MAX_GRAMMAR_CHARACTERS
from modelbay.errors import RequestError
from modelbay.text.reply.format import ID, words

TEXT = "TEXT"
_GROWTH = 32
"""A generated grammar may be this many times as long as one that a user writes."""


class LarkBuilder:
    def __init__(self, tokens: Mapping[str, int]) -> None:
        """`tokens` maps the control tokens in the format's markers to their ids."""
        self._tokens = tokens
        self._parts = re.compile(f"({'|'.join(map(re.escape, [*tokens, ID]))})")
        self._lines = [f"{TEXT}: /(?s:.*)/"]
        self._count = self._size = 0

    def grammar(self, start: str, forcing: bool) -> str:
        """The finished text. Without `forcing`, the model chooses the tokens even of fixed text."""
        options = json.dumps({"no_forcing": not forcing})
        return "\n".join([f"%llguidance {options}", f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"rule_{self._count}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._size += len(body)
        if self._size > _GROWTH * MAX_GRAMMAR_CHARACTERS:
            raise RequestError("tools make too large a grammar. Give fewer.", param="tools")

    def add(self, body: str, options: str = "") -> str:
        """Define a rule, and return its name."""
        self.define((name := self.new_name()) + options, body)
        return name

    def terminal(self, body: str) -> str:
        self.define(name := self.new_name().upper(), body)
        return name

    def literal(self, text: str) -> str:
        """The expression for fixed text. Pass adjacent texts as one, because the lexer takes the
        longest match and does not backtrack."""
        return " ".join(self._part(part) for part in self._parts.split(text) if part) or '""'

    def text_before(self, text: str, mark: str) -> str:
        """The expression for the terminal `text` up to the first `mark`, and then that mark."""
        before, first, rest = mark.partition(words(mark)[0])
        if first in self._tokens:
            return f"{self.terminal(f'{text} {quoted(before)}')} {self.literal(first + rest)}"
        return f"{self.add(f'{text} {quoted(before + first)}', '[lazy]')} {self.literal(rest)}"

    def _part(self, part: str) -> str:
        if part == ID:
            return "/[A-Za-z0-9]{1,9}/"
        return f"<[{self._tokens[part]}]>" if part in self._tokens else quoted(part)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
