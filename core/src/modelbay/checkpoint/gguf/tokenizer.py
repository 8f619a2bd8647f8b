"""Generates transformers' tokenizer, template and sampling files from a GGUF file's metadata."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

from gguf import TokenType

from modelbay.errors import CheckpointError
from modelbay.json_types import Json, JsonObject
from modelbay.plugin import GgufImport, Settings

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


@functools.cache
def _tokenizer_table() -> JsonObject:
    """The table in tokenizers.json. A GGUF file only names its pre-tokenizer; this defines it."""
    return dict(json.loads(Path(__file__).with_name("tokenizers.json").read_bytes()))


def _quoted(text: str) -> str:
    """Put back the quotes that `repr` chose: double only if the text has just single ones."""
    return f'"{text}"' if "'" in text and '"' not in text else f"'{text}'"


class GgufVocabulary:
    def __init__(self, keys: Settings, imported: GgufImport) -> None:
        own = {k.removeprefix(_PREFIX): v for k, v in keys.values.items() if k.startswith(_PREFIX)}
        self._all, self._keys = keys, Settings(own, f"{keys.source} (tokenizer.ggml)")
        self._imported = imported
        self._kind = _tokenizer_table()["models"][
            self._keys.choice("model", _tokenizer_table()["models"])
        ]
        self._tokens = self._list("tokens", str)
        self._types = self._list("token_type", int, [TokenType.NORMAL] * len(self._tokens))

    def files(self) -> dict[str, Callable[[], bytes]]:
        """A maker for each file, so that only those that are read are generated."""
        name, make = {
            "sentencepiece": ("tokenizer.model", self._sentencepiece),
            "bpe": ("tokenizer.json", self._bpe),
            "longest match": ("vocab.txt", self._literals),
        }[self._kind]
        return {
            name: make,
            "tokenizer_config.json": lambda: json.dumps(self._config()).encode(),
            "generation_config.json": lambda: json.dumps(self._generation()).encode(),
        }

    def _config(self) -> JsonObject:
        keys, pieces = self._keys, self._kind == "sentencepiece"
        config: JsonObject = {
            f"{ours}_token": self._tokens[token]
            for theirs, ours in _NAMED.items()
            if (token := self._id(theirs)) is not None
        }
        usual = pieces or (self._kind == "bpe" and "bos" in self._pre_tokenizer)
        config["add_bos_token"] = keys.flag("add_bos_token", usual)
        config["add_eos_token"] = keys.flag("add_eos_token", False)
        if pieces:
            config["legacy"] = self._imported.space_after_control
        if self._kind != "bpe":
            config["added_tokens_decoder"] = {each.pop("id"): each for each in self._added()}
        templates = [
            {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": self._all.text(key)}
            for key in self._all.values
            if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
        ]
        if templates:
            config["chat_template"] = templates if len(templates) > 1 else templates[0]["template"]
        return config

    def _generation(self) -> JsonObject:
        ends = {token for name in ("eos", "eot", "eom") if (token := self._id(name)) is not None}
        # GGUF has keys for only three stop tokens, so llama.cpp also recognizes them by name.
        names = set(_tokenizer_table()["ends"])
        ends |= {
            each["id"] for each in self._added() if each["special"] and each["content"] in names
        }
        given = {key: f"general.sampling.{key}" for key in (*_SAMPLING, "penalty_repeat")}
        values = {key: self._all.values[full] for key, full in given.items() if full in self._all}
        config = {ours: values[key] for key, ours in _SAMPLING.items() if key in values}
        if config:
            config = {"do_sample": config.get("temperature") != 0, **config}
        if "penalty_repeat" in values:
            config["repetition_penalty"] = values["penalty_repeat"]
        if "suppress_tokens" in self._keys:
            config["suppress_tokens"] = self._keys.values["suppress_tokens"]
        return config | {"eos_token_id": sorted(ends)}

    def _added(self) -> list[JsonObject]:
        """The added tokens, which are matched as text before the rest is tokenized.

        Runs of spaces are left to SentencePiece, which finds them itself.
        """
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        flags = {"lstrip": False, "single_word": False, "normalized": False}
        return [
            {"id": token, "content": name, "special": kind in special}
            | {"rstrip": name in self._imported.stripping, **flags}
            for token, (name, kind) in enumerate(zip(self._tokens, self._types, strict=True))
            if name and (kind in special or kind == TokenType.USER_DEFINED)
            if self._kind != "sentencepiece" or name.replace("▁", " ").strip()
        ]

    def _sentencepiece(self) -> bytes:
        """A SentencePiece tokenizer.model."""
        from sentencepiece import sentencepiece_model_pb2

        scores = self._list("scores", float, [0.0] * len(self._tokens))
        ordinary = {
            s for s, kind in zip(scores, self._types, strict=True) if kind == TokenType.NORMAL
        }
        model, seen = sentencepiece_model_pb2.ModelProto(), set[str]()
        unknown = self._types.index(TokenType.UNKNOWN) if TokenType.UNKNOWN in self._types else 0
        unknown = named if (named := self._id("unknown")) is not None else unknown
        for token, (name, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            name = name.replace(" ", "▁")
            if token == unknown or kind == TokenType.UNKNOWN:  # There must be exactly one.
                kind = TokenType.UNKNOWN if token == unknown else TokenType.CONTROL
            elif kind == TokenType.USER_DEFINED and name.strip("▁\n\t\r"):
                kind = TokenType.UNUSED  # It is found by its name, before the text is split.
            if not name or name in seen or "\0" in name or not 1 <= kind <= TokenType.BYTE:
                name, kind = f"[unused {token}]", TokenType.UNUSED
            seen.add(name)
            # A file that was made from a tokenizer.json has no scores, but its ids are in order.
            score = scores[token] if len(ordinary) > 1 else -token
            model.pieces.add(piece=name, score=score, type=kind)
        trainer, normalizer = model.trainer_spec, model.normalizer_spec
        trainer.model_type, trainer.byte_fallback = trainer.BPE, TokenType.BYTE in self._types
        trainer.unk_piece = model.pieces[unknown].piece
        if (start := self._id("bos")) is not None:
            trainer.bos_piece = model.pieces[start].piece
        normalizer.add_dummy_prefix = self._keys.flag("add_space_prefix", True)
        normalizer.remove_extra_whitespaces = self._keys.flag("remove_extra_whitespaces", False)
        return bytes(model.SerializeToString())

    def _literals(self) -> bytes:
        """A vocab.txt of Python byte literals. GGUF stores each without its quotes."""
        kinds = enumerate(zip(self._tokens, self._types, strict=True))
        named = ((token, name) for token, (name, kind) in kinds if kind == TokenType.NORMAL)
        return "".join(f"{token} b{_quoted(name)} 0\n" for token, name in named).encode()

    def _bpe(self) -> bytes:
        """A tokenizer.json for byte-level BPE."""
        used = max((n for n, kind in enumerate(self._types) if kind != TokenType.UNUSED), default=0)
        vocabulary: dict[str, int] = {}
        for token, name in enumerate(self._tokens[: used + 1]):
            vocabulary[f"[unused {token}]" if name in vocabulary else name] = token
        pairs = (merge.split(" ") for merge in self._list("merges", str, [], per_token=False))
        merges = [
            p for p in pairs if len(p) == 2 and all(x in vocabulary for x in (*p, p[0] + p[1]))
        ]
        own = self._pre_tokenizer
        split = {"type": "Split", "behavior": "Isolated", "invert": False}
        steps = [
            split | {"pattern": {"Regex": _tokenizer_table()["patterns"][name]}}
            for name in own["split"]
        ]
        plain = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        as_bytes = {"type": "ByteLevel", **plain}
        model = {"vocab": vocabulary, "merges": merges, "ignore_merges": "whole_words" in own}
        tokenizer = {
            "version": "1.0",
            "added_tokens": self._added(),
            "normalizer": {"type": "NFC"}
            if self._keys.flag("normalizer.nfc", "nfc" in own)
            else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, as_bytes]},
            "decoder": as_bytes,
            "model": {"type": "BPE", **model},
        }
        return json.dumps(tokenizer, ensure_ascii=False).encode()

    @functools.cached_property
    def _pre_tokenizer(self) -> JsonObject:
        """The pre-tokenizer's entry in tokenizers.json."""
        name = self._keys.text("pre", "default")
        for each in _tokenizer_table()["splittings"]:
            if name in each["names"]:
                return dict(each)
        if name == "default":
            raise CheckpointError(
                f"{self._all.source} does not say how its tokenizer splits a text, as files from "
                "before May 2024 do not, and a guess would give the model other tokens than it "
                "learned. Use a newer GGUF file, or the original checkpoint."
            )
        raise self._keys.error(
            "pre", "modelbay does not know that one. Use the original checkpoint"
        )

    def _id(self, name: str) -> int | None:
        token = self._keys.number(f"{name}_token_id", -1)
        return int(token) if 0 <= token < len(self._tokens) else None

    def _list(
        self, key: str, kind: type, default: list[Json] | None = None, *, per_token: bool = True
    ) -> list[Json]:
        """The metadata list `key`, whose items have the type `kind`.

        With `per_token`, it must not be empty, and must be as long as `default` if that is given.
        """
        items = self._keys.values.get(key, default)
        fits = isinstance(items, list) and all(isinstance(item, kind) for item in items[:1])
        if not fits or (per_token and (not items or len(items) != len(default or items))):
            raise CheckpointError(
                f"{self._all.source} has no sound list {_PREFIX}{key}. Download it again."
            )
        return list(items)
