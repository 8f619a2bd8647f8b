"""The tokenizer that `load_tokenizer` returns, and the readers that it can build one with."""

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
        """The ids of the control tokens, which are left out of a reply."""

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        """Encode `text`. `add_special_tokens` adds what surrounds a whole text, usually a BOS.

        With `literal`, the name of a control token is encoded as ordinary text.
        """

    def decode(self, ids: Sequence[int]) -> str:
        """Decode a whole text, control tokens included. An id past `size` adds nothing."""

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which may be part of a character."""

    def token_id(self, name: str) -> int | None:
        """The id of the token with exactly this name."""


class TokenizerReaders(Protocol):
    """The core's tokenizer readers, bound to one checkpoint.

    `special` maps the control tokens' names to ids; by default they come from
    `tokenizer_config.json`. `prefix` names the tokens that start a whole text; by default that file
    decides whether there is a BOS.
    """

    def format(self) -> Literal["tokenizer.json", "sentencepiece", "tiktoken", "other"]:
        """The format of the tokenizer's files, detected from their content."""

    def default(self) -> Vocabulary:
        """The tokenizer that the core would choose."""

    def sentencepiece(
        self, *, special: Mapping[str, int] | None = None, prefix: Sequence[str] | None = None
    ) -> Vocabulary:
        """Read `tokenizer.model` as a SentencePiece model."""

    def tiktoken(
        self,
        *,
        pattern: str,
        special: Mapping[str, int] | None = None,
        prefix: Sequence[str] | None = None,
    ) -> Vocabulary:
        """Read `tokenizer.model` as tiktoken ranks. `pattern` is the regular expression that splits
        the text, which the file does not hold."""
