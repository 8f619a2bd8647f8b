"""The tokenizer that users hold."""

import itertools
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

from modelbay.errors import RequestError
from modelbay.plugin import Conversation, Message, PictureSlot, Tool, Vocabulary
from modelbay.text.messages import check_text, read_messages


class Tokenizer:
    """A model's vocabulary and chat format. Get one from `modelbay.load_tokenizer`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        conversation: Conversation,
        stops: Iterable[str | int],
        stop_texts: Sequence[str] = (),
    ) -> None:
        self._vocabulary, self._conversation = vocabulary, conversation
        self._stop_texts = stop_texts
        tokens = (*stops, *conversation.stop_tokens)
        ids = {vocabulary.token_id(token) if isinstance(token, str) else token for token in tokens}
        self.stop_token_ids: list[int] = sorted(i for i in ids if i is not None and i >= 0)
        """The tokens that end a reply."""

    @property
    def has_chat_template(self) -> bool:
        return self._conversation.render is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        check_text(text, "The text")
        return self._vocabulary.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that the model has but the tokenizer lacks decodes as nothing."""
        ids = list(ids)
        for token in ids:
            if not isinstance(token, numbers.Integral) or token < 0:
                raise RequestError(f"{token!r} is not a token id.")
        skipped = self._vocabulary.special_ids if skip_special_tokens else ()
        size = self._vocabulary.size
        return self._vocabulary.decode([int(i) for i in ids if i < size and i not in skipped])

    @overload
    def apply_chat_template(
        self, messages: Any, tools: Sequence[Tool] | None = None, tokenize: Literal[True] = True
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, messages: Any, tools: Sequence[Tool] | None = None, *, tokenize: Literal[False]
    ) -> str: ...

    def apply_chat_template(
        self, messages: Any, tools: Sequence[Tool] | None = None, tokenize: bool = True
    ) -> list[int] | str:
        """The prompt for a chat, up to where the reply begins. A picture adds nothing here."""
        parts = self._render(read_messages(messages)[0], tools)
        if tokenize:
            return [token for token in self._encode_parts(parts) if isinstance(token, int)]
        return self._as_text(parts)

    def _as_text(self, parts: Sequence[str | int | PictureSlot]) -> str:
        # A run of ids is decoded at once: a single token may be part of a word or a character.
        text = ""
        for are_ids, group in itertools.groupby(parts, lambda part: isinstance(part, int)):
            run: list[Any] = [part for part in group if not isinstance(part, PictureSlot)]
            text += self.decode(run) if are_ids else "".join(run)
        return text

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None
    ) -> Sequence[str | int | PictureSlot]:
        if self._conversation.render is None:
            raise RequestError(
                "This model has no chat template, so it only completes text. Use `modelbay run` "
                "or completions, or give it a template with --conv-template."
            )
        prompt = self._conversation.render(messages, tools)
        return [prompt] if isinstance(prompt, str) else prompt

    def _encode_parts(self, parts: Sequence[str | int | PictureSlot]) -> list[int | PictureSlot]:
        tokens: list[int | PictureSlot] = []
        for part in parts:
            tokens += (
                self.encode(part, add_special_tokens=False) if isinstance(part, str) else [part]
            )
        return tokens
