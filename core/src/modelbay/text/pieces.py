"""Vocabularies from SentencePiece models, tiktoken ranks and plain lists of tokens.

These files do not hold all of a model's control tokens, so the added tokens are given separately.
"""

import abc
import collections
import functools
from collections.abc import Mapping, Sequence

from modelbay.errors import CheckpointError
from modelbay.json_types import JsonObject
from modelbay.text import exporting
from modelbay.text.added import StretchEncoder, library_errors
from modelbay.text.settings import AddedToken, TokenizerSettings

# `normalizer_spec { add_dummy_prefix: false }`. Protobuf merges what is appended to a message.
_NO_WORD_START = b"\x1a\x02\x18\x00"


class _SplitVocabulary(StretchEncoder):
    """Cuts a text at the added tokens, and gives each stretch between them to a library."""

    def __init__(
        self,
        pieces: int,
        added: Sequence[AddedToken],
        prefix: Sequence[str],
        suffix: Sequence[str] = (),
    ) -> None:
        self._pieces, self.added = pieces, added
        self._by_name = {token.name: token for token in added}
        self._by_id = {token.id: token for token in added}
        self.size = max([pieces - 1, *self._by_id]) + 1
        self.special_ids = frozenset(token.id for token in added if token.special)
        self._prefix, self._suffix = self._ids_of(prefix), self._ids_of(suffix)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        ids = self.encode_split(text, literal=literal)
        return self.framed(ids) if add_special_tokens else ids

    def framed(self, ids: list[int]) -> list[int]:
        has_prefix = ids[: len(self._prefix)] == self._prefix
        return ([] if has_prefix else self._prefix) + ids + self._suffix

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, token: int) -> bytes:
        if token in self._by_id:
            return self._by_id[token].name.encode()
        return self._piece_bytes(token) if 0 <= token < self._pieces else b""

    def token_id(self, name: str) -> int | None:
        return self._by_name[name].id if name in self._by_name else self._piece_id(name)

    def _ids_of(self, names: Sequence[str]) -> list[int]:
        return [token for name in names if (token := self.token_id(name)) is not None]

    @abc.abstractmethod
    def _piece_bytes(self, token: int) -> bytes: ...

    @abc.abstractmethod
    def _piece_id(self, name: str) -> int | None: ...


class SentencePieceVocabulary(_SplitVocabulary):
    def __init__(
        self,
        model: bytes,
        settings: TokenizerSettings,
        added: Sequence[AddedToken],
        prefix: Sequence[str] | None,
    ) -> None:
        from sentencepiece import SentencePieceProcessor, set_min_log_level

        set_min_log_level(2)  # It warns on stderr of harmless pieces in published files.
        self._model = processor = SentencePieceProcessor(model_proto=model)
        self._bare = bare = SentencePieceProcessor(model_proto=model + _NO_WORD_START)
        config, named = settings.config, settings.named_tokens()
        self._first = processor if config.flag("add_prefix_space", True) else bare
        # transformers' `legacy` gives text after a control token the word-start mark too.
        self._later = self._first if config.flag("legacy", True) else bare
        self._marks_start = self._first.encode("a") != bare.encode("a")

        count = processor.get_piece_size()
        is_control = zip(processor.is_control(list(range(count))), range(count), strict=True)
        controls = [processor.unk_id(), *(token for control, token in is_control if control)]
        own = [AddedToken(processor.id_to_piece(token), token) for token in controls]
        if prefix is None:
            wanted = config.flag("add_bos_token", True) and processor.bos_id() >= 0
            prefix = (
                [named.get("bos_token") or processor.id_to_piece(processor.bos_id())]
                if wanted
                else []
            )
        suffix = [named.get("eos_token", "")] if config.flag("add_eos_token", False) else []
        super().__init__(count, [*own, *added], prefix, suffix)

    def decode(self, ids: Sequence[int]) -> str:
        text = super().decode(ids)
        return text.removeprefix(" ") if self._marks_start else text

    def encode_stretch(self, text: str, first: bool) -> list[int]:
        return (self._first if first else self._later).encode(text)

    def spell(self, token: int) -> list[int]:
        name = self._model.id_to_piece(token)
        return [*self._bare.encode(name[:1]), *self._bare.encode(name[1:])]

    def as_json(self) -> JsonObject:
        marks = [each.encode("a") != self._bare.encode("a") for each in (self._first, self._later)]
        return exporting.sentencepiece(self._model.serialized_model_proto(), self.added, *marks)

    def piece_name(self, token: int) -> str | None:
        name = self._model.id_to_piece(token) if token < self._pieces else None
        return name if name and self._bare.encode(name) == [token] else None

    def _piece_bytes(self, token: int) -> bytes:
        piece = self._model.id_to_piece(token)
        if self._model.is_byte(token):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    def _piece_id(self, name: str) -> int | None:
        token = self._model.piece_to_id(name)
        return token if self._model.id_to_piece(token) == name else None


class _ByteVocabulary(_SplitVocabulary):
    """A vocabulary whose tokens are byte strings, with a token for every single byte."""

    def __init__(
        self, tokens: Mapping[int, bytes], added: Sequence[AddedToken], prefix: Sequence[str]
    ) -> None:
        self._tokens, self._ids = tokens, {piece: token for token, piece in tokens.items()}
        count = max(tokens, default=-1) + 1
        known = tokens.keys() | {token.id for token in added}
        after = min((token.id for token in added if token.id >= count), default=count)
        # The file has no end mark, so a truncated one shows only as gaps among the ids.
        if (
            sum(1 <= token < count for token in known) < count - 1
            or (after > count and 0 in tokens)
            or not all(bytes([byte]) in self._ids for byte in range(256))
        ):
            raise CheckpointError(
                f"The tokenizer's file holds {len(tokens)} tokens, and some are missing. Download "
                "it again."
            )
        super().__init__(count, added, prefix)

    def spell(self, token: int) -> list[int]:
        return [self._ids[bytes([byte])] for byte in self._tokens[token]]

    def _piece_bytes(self, token: int) -> bytes:
        return self._tokens.get(token, b"")

    def _piece_id(self, name: str) -> int | None:
        return self._ids.get(name.encode())


class TiktokenVocabulary(_ByteVocabulary):
    """Byte-level BPE as in tiktoken: the pair that makes the lowest id merges first."""

    def __init__(
        self,
        tokens: Mapping[int, bytes],
        pattern: str,
        added: Sequence[AddedToken],
        prefix: Sequence[str],
    ) -> None:
        import tiktoken

        super().__init__(tokens, added, prefix)
        self._pattern = pattern
        self._encoding = tiktoken.Encoding(
            "checkpoint", pat_str=pattern, mergeable_ranks=self._ids, special_tokens={}
        )

    def encode_stretch(self, text: str, first: bool) -> list[int]:
        with library_errors():
            return self._encoding.encode_ordinary(text)

    def as_json(self) -> JsonObject:
        return exporting.byte_pairs(self._ids, self.added, self._pattern)


class LongestMatchVocabulary(_ByteVocabulary):
    """A greedy tokenizer, which takes the longest token that matches at each position."""

    @functools.cached_property
    def _lengths(self) -> dict[bytes, list[int]]:
        """For each two-byte prefix, the lengths of the tokens that have it, longest first."""
        lengths = collections.defaultdict(set)
        for token, piece in self._tokens.items():
            if token not in self._by_id:
                lengths[piece[:2]].add(len(piece))
        return {start: sorted(each, reverse=True) for start, each in lengths.items()}

    def as_json(self) -> JsonObject:
        own = {piece: token for piece, token in self._ids.items() if token not in self._by_id}
        return exporting.longest_match(own, self.added)

    def encode_stretch(self, text: str, first: bool) -> list[int]:
        data, at, ids = text.encode(), 0, []
        while at < len(data):
            pieces = (data[at : at + n] for n in (*self._lengths.get(data[at : at + 2], ()), 1))
            piece = next(piece for piece in pieces if piece in self._ids)
            ids.append(self._ids[piece])
            at += len(piece)
        return ids
