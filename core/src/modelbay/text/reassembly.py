"""Detects a control token that a chat template has assembled from the pieces of a message.

Escaping covers only the names that a message holds whole. A template that deletes `/think` turns
`<|im_/thinkend|>` into a new one. So a chat that contains the punctuation of such names is rendered
a second time with it blanked out, and the real prompt must not have more control tokens than that.
"""

import collections
import re
from collections.abc import Callable, Mapping, Sequence

from modelbay.errors import RequestError
from modelbay.json_types import Json
from modelbay.plugin import Message, PictureSlot, Tool
from modelbay.text.escaping import ControlTokens
from modelbay.text.names import NameMatcher

Parts = Sequence[str | int | PictureSlot]
Render = Callable[[Sequence[Message], Sequence[Tool] | None], Parts]

_THINKING = ("<think>", "</think>", "<seed:think>", "</seed:think>")
"""Templates look for these in a message, and may write other control tokens then."""


class ReassemblyCheck:
    def __init__(self, controls: ControlTokens, placeholders: Sequence[str]) -> None:
        self._controls = controls
        # A name that is still whole after escaping was written or allowed by modelbay.
        self._whole = NameMatcher([*controls.by_name, *placeholders, *_THINKING])
        openers = {"|", *(name.lstrip()[:1] for name in controls.by_name)}
        self._blanks = {ord(each): "_" for each in openers if re.fullmatch(r"\W", each)}

    def check(
        self,
        prompt: Parts,
        messages: Sequence[Message],
        tools: Sequence[Tool] | None,
        render: Render,
    ) -> None:
        """Raise a `RequestError` if `prompt` has a control token that a message's text produced.

        `prompt` is what `render` made of the escaped messages and tools.
        """
        chat = [list(messages), tools and list(tools)]
        if (blanked := self._blanked(chat)) == chat:
            return
        try:
            expected = self._count(render(*blanked))
        except RequestError:  # The format needs that punctuation, so there is nothing to compare.
            return
        if surplus := self._count(prompt) - expected:
            name = next(name for name, t in self._controls.by_name.items() if t in surplus)
            raise RequestError(
                f"The model's chat format would make the control token {name} out of a message's "
                "text. Change that text, or set allow_control_tokens if you trust it.",
                param="messages",
            )

    def _blanked(self, value: Json) -> Json:
        """`value` with `_` for the punctuation that could form a name. Whole names are kept."""
        if isinstance(value, Mapping):
            return {self._blanked(key): self._blanked(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._blanked(each) for each in value]
        if not isinstance(value, str):
            return value
        pieces, at = list[str](), 0
        for found in self._whole.find(value):
            pieces += value[at : found.start()].translate(self._blanks), found[0]
            at = found.end()
        return "".join([*pieces, value[at:].translate(self._blanks)])

    def _count(self, parts: Parts) -> collections.Counter[int]:
        controls, tokens = self._controls, collections.Counter[int]()
        for part in parts:
            if isinstance(part, str):
                tokens.update(controls.by_name[found[0]] for found in controls.names.find(part))
            elif isinstance(part, int) and part in controls.ids:
                tokens[part] += 1
        return tokens
