"""Tokenizers that the `tokenizers` library runs. A `tokenizer.json` is run exactly as written."""

import functools
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from modelbay.text.settings import TokenizerSettings

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes each byte as a printable character."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


class FastVocabulary:
    def __init__(self, tokenizer: Any, settings: TokenizerSettings) -> None:
        import tokenizers

        tokenizer.no_truncation()
        tokenizer.no_padding()
        for token in settings.added_tokens():
            if tokenizer.token_to_id(token.name) is None and token.id == tokenizer.get_vocab_size():
                flags = {"special": token.special, "lstrip": token.lstrip, "rstrip": token.rstrip}
                tokenizer.add_tokens([tokenizers.AddedToken(token.name, normalized=False, **flags)])
        self._tokenizer, self._settings = tokenizer, settings
        self._added = tokenizer.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._bytes: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self.size = max([tokenizer.get_vocab_size(False) - 1, *self._added]) + 1
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)

    @classmethod
    def from_json(cls, text: str, settings: TokenizerSettings) -> Self:
        import tokenizers

        return cls(tokenizers.Tokenizer.from_str(text), settings)

    @classmethod
    def from_transformers(cls, folder: Path, settings: TokenizerSettings) -> Self:
        """Any other format that transformers can convert."""
        import transformers

        transformers.logging.set_verbosity_error()
        options = {"trust_remote_code": False, "local_files_only": True}
        try:
            loaded = transformers.AutoTokenizer.from_pretrained(folder, **options)
        except ValueError:
            # For some model types it looks only for a tokenizer.json.
            if not (folder / "merges.txt").is_file():
                raise
            loaded = transformers.GPT2Tokenizer.from_pretrained(folder, **options)
        return cls(loaded.backend_tokenizer, settings)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, literal: bool = False
    ) -> list[int]:
        with self._lock:
            self._tokenizer.encode_special_tokens = literal
            ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        return self._framed(ids) if add_special_tokens else ids

    def _framed(self, ids: list[int]) -> list[int]:
        """With what `tokenizer_config.json` asks for and `tokenizer.json` has not added."""
        named, config = self._settings.named_tokens(), self._settings.config
        bos, eos = (self.token_id(named.get(key, "")) for key in ("bos_token", "eos_token"))
        if ids[:2] == [bos, bos]:  # The text brought its own.
            ids = ids[1:]
        if bos is not None and config.flag("add_bos_token", False) and ids[:1] != [bos]:
            ids = [bos, *ids]
        if eos is not None and config.flag("add_eos_token", False) and ids[-1:] != [eos]:
            ids = [*ids, eos]
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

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
            alphabet = _byte_alphabet()
            return (
                bytes(map(alphabet.__getitem__, name))
                if set(name) <= alphabet.keys()
                else name.encode()
            )
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        # After another token, so that a word-start mark becomes its space.
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor)).encode()
