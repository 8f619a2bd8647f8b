"""Loads a checkpoint's tokenizer, telling its format by the files' content, not just by name."""

import ast
import base64
import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from modelbay.checkpoint import limits
from modelbay.checkpoint.folder import TEKKEN, Folder
from modelbay.errors import CheckpointError, ModelbayError, describe
from modelbay.plugin import Vocabulary
from modelbay.text.fast import FastVocabulary
from modelbay.text.pieces import LongestMatchVocabulary, SentencePieceVocabulary, TiktokenVocabulary
from modelbay.text.settings import AddedToken, TokenizerSettings

_MODEL = "tokenizer.model"
_RANK_LINE = re.compile(r"[A-Za-z0-9+/]+=* \d+\r?\n")


def _base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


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
        if self._folder.has_file(TEKKEN):
            return self._tekken()
        if name := self._folder.token_list():
            return self._longest_match(name)
        if not any(map(self._folder.has_file, ("vocab.json", "vocab.txt"))):
            raise CheckpointError(
                f"{self._folder.path} has no tokenizer: expected tokenizer.json, {_MODEL}, "
                f"{TEKKEN}, or vocab.json with merges.txt. Download the tokenizer's files too."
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
            lines = map(str.split, self._folder.read_text(_MODEL).strip().splitlines())
            tokens = {int(rank): _base64(token) for token, rank in filter(None, lines)}
            prefix = self._prefix(False) if prefix is None else prefix
            return TiktokenVocabulary(tokens, pattern, self._added(special), prefix)

    def _tekken(self) -> Vocabulary:
        """Read Mistral's Tekken file: tiktoken ranks, after a fixed number of control tokens."""
        file = self._folder.settings(TEKKEN)
        config = file.section("config")
        first, size = config.size("default_num_special_tokens"), config.size("default_vocab_size")
        if "special_tokens" not in file:
            raise CheckpointError(
                f"{self._folder.path / TEKKEN} is of an early version, which does not name its "
                "control tokens. Add the publisher's tokenizer.json to the folder."
            )
        if first > limits.ADDED_TOKENS:
            raise limits.exceeded("The tokenizer", limits.ADDED_TOKENS, "added tokens")
        with self._reading(TEKKEN):
            names = {each["rank"]: each["token_str"] for each in file.values["special_tokens"]}
            added = [AddedToken(names.get(n, f"<SPECIAL_{n}>"), n) for n in range(first)]
            ranks = enumerate(file.values["vocab"][: size - first], first)
            tokens = {token: _base64(each["token_bytes"]) for token, each in ranks}
            return TiktokenVocabulary(tokens, config.text("pattern"), added, self._prefix(True))

    def _longest_match(self, name: str) -> Vocabulary:
        """Read a list of tokens. Each line is a Python literal, or `id literal length`."""
        with self._reading(name):
            tokens = {}
            for number, line in enumerate(re.split(r"\r?\n", self._folder.read_text(name).strip())):
                numbered = re.fullmatch(r"(\d{1,9}) (.*) \d+", line)
                piece = ast.literal_eval(numbered[2] if numbered else line)
                piece = piece if isinstance(piece, bytes) else piece.encode()
                tokens[int(numbered[1]) if numbered else number] = piece
            return LongestMatchVocabulary(tokens, self._added(None), self._prefix(False))

    def _prefix(self, usual: bool) -> list[str]:
        """The BOS token's name, if texts begin with it. `usual` is `add_bos_token`'s default."""
        wanted = self._settings.config.flag("add_bos_token", usual)
        return [self._settings.named_tokens().get("bos_token", "")] if wanted else []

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
