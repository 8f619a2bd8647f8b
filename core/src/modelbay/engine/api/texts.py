"""What embeddings and reranking share: a text's tokens, and what happens if they are too many."""

from modelbay.engine.api.limits import MAX_PROMPT_TOKENS
from modelbay.engine.model import RunningModel
from modelbay.errors import RequestError
from modelbay.fields import Fields
from modelbay.text.encoding import Limit


class LengthRule:
    def __init__(self, model: RunningModel, fields: Fields, *, cuts: bool) -> None:
        """`cuts` is the default of `truncate`."""
        asked: int | None = fields.integer("truncate_prompt_tokens", None, -1)
        if asked == 0:
            raise fields.error("truncate_prompt_tokens", "must be 1 or more, or -1 for the limit")
        self._model, self.cuts = model, fields.flag("truncate", cuts) or asked is not None
        self.longest = min(asked if asked and asked > 0 else model.longest_text, model.longest_text)

    def encode(self, text: str, param: str, *, framed: bool) -> list[int]:
        # A text that is too long is still counted, for the error to say its length, up to a point.
        limit = Limit(MAX_PROMPT_TOKENS if self.cuts else 2 * self.longest, param)
        text = text.lower() if self._model.recipe.lower_case else text
        try:
            return self._model.tokenizer._encode_within(text, limit, add_special_tokens=framed)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            length = f"A text of {len(text):,} characters has over {limit.tokens:,} tokens"
            raise self._too_long(length, param) from error

    def check(self, tokens: int, what: str, param: str) -> None:
        if tokens > self.longest and not self.cuts:
            raise self._too_long(f"{what} has {tokens:,} tokens", param)

    def _too_long(self, length: str, param: str) -> RequestError:
        way = "" if self.cuts else ", or set truncate to true to leave out its end"
        return RequestError(
            f"{length}, but this model's context holds {self.longest:,} tokens. Split it{way}.",
            param=param,
            code="context_length_exceeded",
        )
