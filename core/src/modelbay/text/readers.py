"""Chooses a tokenizer's reader by what its files hold, never by their names alone."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError, ModelbayError, describe
from modelbay.plugin import Vocabulary
from modelbay.text.fast import FastVocabulary
from modelbay.text.pieces import SentencePieceVocabulary, TiktokenVocabulary
from modelbay.text.settings import AddedToken, TokenizerSettings

_MODEL = "tokenizer.model"
_RANK_LINE = re.compile(r"[A-Za-z0-9+/]+=* \d+\r?\n")


class Readers:
    """Implements `modelbay.plugin.TokenizerReaders`."""

    def __init__(self, folder: Folder, settings: TokenizerSettings) -> None:
        self._folder, self._settings = folder, settings

    def format(self) -> Literal["tokenizer.json", "sentencepiece", "tiktoken", "other"]:
        if self._folder.has_file("tokenizer.json"):
            return "tokenizer.json"
        if self._folder.has_file(_MODEL):
            start = self._folder.read_bytes(_MODEL, 1024)
            ranks = _RANK_LINE.match(start.decode(json.detect_encoding(start), "replace"))
            return "tiktoken" if ranks else "sentencepiece"
        return "other"

    def default(self) -> Vocabulary:
        match self.format():
            case "tokenizer.json":
                with self._reading("tokenizer.json"):
                    text = self._folder.read_text("tokenizer.json")
                    return FastVocabulary.from_json(text, self._settings)
            case "sentencepiece":
                return self.sentencepiece()
            case "tiktoken":
                raise CheckpointError(
                    f"{self._folder.path / _MODEL} holds tiktoken ranks, which do not say how to "
                    "split a text, and this family's plugin does not either. Add the "
                    "publisher's tokenizer.json to the folder."
                )
        if not any(map(self._folder.has_file, ("vocab.json", "vocab.txt"))):
            raise CheckpointError(
                f"{self._folder.path} has no tokenizer: expected tokenizer.json, {_MODEL}, or "
                "vocab.json with merges.txt. Download the tokenizer's files too."
            )
        with self._reading("the tokenizer's files"):
            return FastVocabulary.from_transformers(self._folder, self._settings)

    def sentencepiece(
        self, *, special: Mapping[str, int] | None = None, prefix: Sequence[str] | None = None
    ) -> Vocabulary:
        with self._reading(_MODEL):
            model = self._folder.read_bytes(_MODEL)
            return SentencePieceVocabulary(model, self._settings, self._added(special), prefix)

    def tiktoken(
        self,
        *,
        pattern: str,
        special: Mapping[str, int] | None = None,
        prefix: Sequence[str] | None = None,
    ) -> Vocabulary:
        with self._reading(_MODEL):
            ranks = self._folder.read_text(_MODEL)
            return TiktokenVocabulary(ranks, pattern, self._settings, self._added(special), prefix)

    def _added(self, special: Mapping[str, int] | None) -> list[AddedToken]:
        if special is None:
            return self._settings.added_tokens()
        return [AddedToken(name, token) for name, token in special.items()]

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ModelbayError, KeyboardInterrupt):
            raise
        except BaseException as error:  # A Rust library's panic is no Exception.
            raise CheckpointError(
                f"Cannot read {what} in {self._folder.path} ({describe(error)}). "
                "It may be cut off: download it again."
            ) from error
