"""Tokenizers that the `tokenizers` library runs. A `tokenizer.json` is run exactly as written."""

import functools
import json
import math
import re
import secrets
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from modelbay.checkpoint import limits
from modelbay.checkpoint.folder import Folder
from modelbay.errors import CheckpointError
from modelbay.json_types import Json, JsonObject
from modelbay.text.added import PairFrame, StretchEncoder, frame_like, library_errors
from modelbay.text.settings import AddedToken, TokenizerSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer as LibraryTokenizer

_HARMLESS = re.compile(r"\w+_tokens?|added_tokens_decoder|tokenizer_class")
_LONG = 4096
"""Inputs at least this long use the library's batch methods, since only those release the GIL."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@functools.cache
def byte_alphabet() -> dict[str, int]:
    """The byte for each character of byte-level BPE, which writes bytes as printable text."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


def _copy_harmless(folder: Folder, copy: Path) -> None:
    """Copy a tokenizer's files as UTF-8, for transformers to load.

    Settings that could make it import code or open a path are left out.
    """
    for name in filter(folder.has_file, ("vocab.json", "vocab.txt", "merges.txt")):
        (copy / name).write_bytes(folder.read_text(name).encode())
    files = {
        name: {
            key: value
            for key, value in folder.settings(name).values.items()
            if isinstance(value, bool) or _HARMLESS.fullmatch(key)
        }
        for name in ("tokenizer_config.json", "special_tokens_map.json")
    }
    files["added_tokens.json"] = dict(folder.settings("added_tokens.json").values)
    files["config.json"] = {"model_type": folder.settings("config.json").text("model_type")}
    for name, values in files.items():
        (copy / name).write_text(json.dumps(values))


def _growth(step: Json) -> float:
    """The largest factor by which a step of a tokenizer.json can lengthen a text."""
    if isinstance(step, list):
        return math.prod(map(_growth, step))
    match step:
        case {"type": "Replace", "pattern": pattern, "content": str(content)}:
            return max(1, len(content) / max(1, len(pattern.get("String", ""))))
        case {"type": "ByteLevel"}:
            return 2
        case {"type": "Sequence"}:
            return _growth([*step.values()])
    return 1


def _encode(tokenizer: "LibraryTokenizer", text: str, framed: bool = False) -> list[int]:
    with library_errors():
        if len(text) < _LONG:
            return tokenizer.encode(text, add_special_tokens=framed).ids
        return tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids


class FastVocabulary(StretchEncoder):
    """A `modelbay.plugin.Vocabulary` over a `tokenizers.Tokenizer`."""

    def __init__(self, tokenizer: "LibraryTokenizer", settings: TokenizerSettings) -> None:
        import tokenizers

        steps = filter(None, (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder))
        if _growth([json.loads(step.__getstate__()) for step in steps]) > limits.TEXT_GROWTH:
            raise CheckpointError(
                f"The tokenizer could make a text over {limits.TEXT_GROWTH} times longer, which no "
                "real one does. Restore the publisher's file."
            )
        tokenizer.no_truncation()
        tokenizer.no_padding()
        for token in settings.added_tokens():
            if tokenizer.token_to_id(token.name) is None and token.id == tokenizer.get_vocab_size():
                flags = {"special": token.special, "lstrip": token.lstrip, "rstrip": token.rstrip}
                tokenizer.add_tokens([tokenizers.AddedToken(token.name, normalized=False, **flags)])
        self._tokenizer, self._settings = tokenizer, settings
        self.added = [
            AddedToken(token.content, id, token.special, token.lstrip, token.rstrip)
            for id, token in tokenizer.get_added_tokens_decoder().items()
        ]
        self._named = settings.named_tokens()
        # `_plain` is the same model without its added tokens. Putting the special token `_opener`
        # before a stretch makes the library encode it as one that does not begin the text.
        self._plain, self._opener = tokenizers.Tokenizer(tokenizer.model), secrets.token_hex()
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = tokenizer.pre_tokenizer
        self._plain.add_special_tokens([self._opener])
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._bytes: dict[int, bytes] = {}
        self.size = max([tokenizer.get_vocab_size(False) - 1, *(t.id for t in self.added)]) + 1
        self.special_ids = frozenset(token.id for token in self.added if token.special)

    @classmethod
    def from_json(cls, text: str, settings: TokenizerSettings) -> Self:
        import tokenizers

        return cls(tokenizers.Tokenizer.from_str(text), settings)

    @classmethod
    def from_transformers(cls, folder: Folder, settings: TokenizerSettings) -> Self:
        """Load any other format that transformers can convert, such as vocab.json."""
        import transformers

        transformers.logging.set_verbosity_error()
        options = {"trust_remote_code": False, "local_files_only": True}
        with tempfile.TemporaryDirectory() as copy:
            _copy_harmless(folder, Path(copy))
            try:
                loaded = transformers.AutoTokenizer.from_pretrained(copy, **options)
            except ValueError:
                # For some model types AutoTokenizer looks only for a tokenizer.json.
                if not folder.has_file("merges.txt"):
                    raise
                loaded = transformers.GPT2Tokenizer.from_pretrained(copy, **options)
        return cls(loaded.backend_tokenizer, settings)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        if literal:
            ids = self.encode_split(text, literal=True)
            return self.framed(ids) if add_special_tokens else ids
        ids = _encode(self._tokenizer, text, add_special_tokens)
        return self._as_configured(ids) if add_special_tokens else ids

    def encode_stretch(self, text: str, first: bool) -> list[int]:
        if first:
            return _encode(self._plain, text)
        return _encode(self._plain, self._opener + text)[1:]

    def framed(self, ids: list[int]) -> list[int]:
        return frame_like(self.encode("a", add_special_tokens=True), self._anchor, ids)

    def pair_frame(self) -> PairFrame:
        with library_errors():
            pair = self._tokenizer.encode("a", "a")
        ids, size = pair.ids, len(self._anchor)
        first, second = [n for n, added in enumerate(pair.special_tokens_mask) if not added][::size]
        between = ids[first + size : second]
        if not between:  # Nothing would tell the model where the query ends.
            return super().pair_frame()
        typed = pair.type_ids.index(1) - first - size if 1 in pair.type_ids else None
        return PairFrame(ids[:first], between, ids[second + size :], typed)

    def as_json(self) -> JsonObject:
        return json.loads(self._tokenizer.to_str())

    def spell(self, token: int) -> list[int]:
        name, model = self._tokenizer.id_to_token(token), self._tokenizer.model
        assert name is not None
        with library_errors():
            return [piece.id for part in (name[:1], name[1:]) for piece in model.tokenize(part)]

    def _as_configured(self, ids: list[int]) -> list[int]:
        """Add the BOS or EOS that `tokenizer_config.json` asks for and `tokenizer.json` omits."""
        named, config = self._named, self._settings.config
        bos, eos = (self.token_id(named.get(key, "")) for key in ("bos_token", "eos_token"))
        if ids[:2] == [bos, bos]:  # The text already began with a BOS.
            ids = ids[1:]
        if bos is not None and config.flag("add_bos_token", False) and ids[:1] != [bos]:
            ids = [bos, *ids]
        if eos is not None and config.flag("add_eos_token", False) and ids[-1:] != [eos]:
            ids = [*ids, eos]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        if len(ids) < _LONG:
            return self._tokenizer.decode(list(ids), skip_special_tokens=False)
        return self._tokenizer.decode_batch([list(ids)], skip_special_tokens=False)[0]

    def token_id(self, name: str) -> int | None:
        return self._tokenizer.token_to_id(name)

    def token_bytes(self, token: int) -> bytes:
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def _find_bytes(self, token: int) -> bytes:
        name = self._tokenizer.id_to_token(token)
        if name is None:
            return b""
        if token in self.special_ids:
            return name.encode()
        if self._byte_level:
            alphabet = byte_alphabet()
            return (
                bytes(map(alphabet.__getitem__, name))
                if set(name) <= alphabet.keys()
                else name.encode()
            )
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # Decode it after another token, so that a word-start mark becomes a space.
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor)).encode()
