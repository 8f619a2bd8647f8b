"""Fill-in-the-middle: the prompt for a completion that has a `suffix`."""

import re

from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.plugin import Infill
from modelbay.text.encoding import PromptLimit, encoding
from modelbay.text.escaping import ControlTokens
from modelbay.text.infill import marks_of


class InfillPrompt:
    def __init__(self, model: RunningModel, suffix: str) -> None:
        tokenizer = self._tokenizer = model.tokenizer
        infill: Infill | None = tokenizer._infill
        if infill is None:
            raise RequestError(
                f"{model.name} has no marks for filling in the middle. Leave out suffix, or "
                "choose a model for code that has them.",
                param="suffix",
            )
        self._pattern, self._suffix = infill.pattern, suffix
        names = [*marks_of(infill), *infill.stop_tokens]
        found = {name: tokenizer._vocabulary.token_id(name) for name in names}
        tokens = {name: token for name, token in found.items() if token is not None}
        self.stop_tokens = frozenset(tokens.values())
        marks = {name: tokens[name] for name in marks_of(infill) if name in tokens}
        self._controls = ControlTokens(tokenizer._encoder.stretches, marks, {}, ())

    def encode(self, prefix: str, limit: PromptLimit) -> list[int]:
        """Tokenize the prompt. A marker's name in the prefix or suffix stays plain text, since a
        source file may well contain it."""
        given = [{"role": "user", "content": text} for text in (prefix, self._suffix)]
        before, after = self._controls.escape(given, None, limit.characters)[0]
        texts = {"{prefix}": before["content"], "{suffix}": after["content"]}
        prompt = re.sub(r"\{prefix\}|\{suffix\}", lambda place: texts[place[0]], self._pattern)
        with encoding(self._controls, limit):
            return self._tokenizer._encoder.encode(prompt, add_special_tokens=True)
