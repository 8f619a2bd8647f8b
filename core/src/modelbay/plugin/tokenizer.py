"""The tokenizer that a plugin returns, and the readers that it can make one with."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, Protocol, runtime_checkable


@runtime_checkable
class Vocabulary(Protocol):
    """Text to token ids and back."""

    @property
    def size(self) -> int:
        """One more than the highest id. The model may have more outputs than this."""

    @property
    def special_ids(self) -> Collection[int]:
        """Control tokens, which stay out of a reply."""

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        """`add_special_tokens` frames a whole text, usually with a BOS token.

        With `literal`, the name of a control token is ordinary text.
        """

    def decode(self, ids: Sequence[int]) -> str:
        """A whole text, control tokens included. An id past `size` is nothing."""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text; it may be part of a character."""

    def token_id(self, name: str) -> int | None:
        """The id of the token with exactly this name."""


class TokenizerReaders(Protocol):
    """The core's readers, bound to one checkpoint.

    `special` names the control tokens; by default they come from `tokenizer_config.json`.
    `prefix` names the tokens that start a whole text; by default that file decides on a BOS.
    """

    def format(self) -> Literal["tokenizer.json", "sentencepiece", "tiktoken", "other"]:
        """What the files hold, judged by their content."""

    def default(self) -> Vocabulary:
        """The tokenizer that the core would choose."""

    def sentencepiece(
        self, *, special: Mapping[str, int] | None = None, prefix: Sequence[str] | None = None
    ) -> Vocabulary:
        """`tokenizer.model` as a SentencePiece model."""

    def tiktoken(
        self,
        *,
        pattern: str,
        special: Mapping[str, int] | None = None,
        prefix: Sequence[str] | None = None,
    ) -> Vocabulary:
        """`tokenizer.model` as tiktoken ranks. The file lacks `pattern`, which splits the text."""
