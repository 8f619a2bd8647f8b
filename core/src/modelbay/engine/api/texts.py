"""Tokenizes the texts to embed or rerank, and applies the request's limit on their length."""

from modelbay.engine.api.limits import MAX_PROMPT_TOKENS
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.encoding import PromptLimit


class LengthRule:
    """The longest text that a request allows, and whether longer ones are truncated or refused."""

    def __init__(self, model: RunningModel, fields: Fields, *, truncates: bool) -> None:
        """`truncates` is the default of the field `truncate`."""
        asked: int | None = fields.integer("truncate_prompt_tokens", None, -1)
        if asked == 0:
            raise fields.error("truncate_prompt_tokens", "must be 1 or more, or -1 for the limit")
        self._model, self.truncates = model, fields.flag("truncate", truncates) or asked is not None
        self.longest = min(asked if asked and asked > 0 else model.longest_text, model.longest_text)

    def encode(self, text: str, param: str, *, add_special_tokens: bool) -> list[int]:
        # Tokenize somewhat past the limit, so that the error can usually state the text's length.
        limit = PromptLimit(MAX_PROMPT_TOKENS if self.truncates else 2 * self.longest, param)
        text = text.lower() if self._model.recipe.lower_case else text
        try:
            return self._model.tokenizer._encode_within(
                text, limit, add_special_tokens=add_special_tokens
            )
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            length = f"A text of {len(text):,} characters has over {limit.tokens:,} tokens"
            raise self._too_long(length, param) from error

    def check(self, tokens: int, what: str, param: str) -> None:
        if tokens > self.longest and not self.truncates:
            raise self._too_long(f"{what} has {tokens:,} tokens", param)

    def _too_long(self, length: str, param: str) -> RequestError:
        way = "" if self.truncates else ", or set truncate to true to leave out its end"
        return RequestError(
            f"{length}, but this model's context holds {self.longest:,} tokens. Split it{way}.",
            param=param,
            code="context_length_exceeded",
        )
