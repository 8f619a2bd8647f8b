"""Writes vocabularies of other formats as a tokenizer.json, which the hosts of a bundle read."""

from collections.abc import Mapping, Sequence

from modelbay.json_types import JsonObject
from modelbay.text.fast import byte_alphabet
from modelbay.text.settings import AddedToken

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_SPACE = "▁"


def byte_pairs(ranks: Mapping[bytes, int], added: Sequence[AddedToken], pattern: str) -> JsonObject:
    """Export tiktoken's ranks as a byte-level BPE model. `pattern` pre-tokenizes the text."""
    vocabulary = _in_byte_alphabet(ranks)
    model = {"type": "BPE", "vocab": vocabulary, "ignore_merges": True}
    split = {
        "type": "Split",
        "pattern": {"Regex": pattern},
        "behavior": "Isolated",
        "invert": False,
    }
    steps = {"type": "Sequence", "pretokenizers": [split, _BYTES]}
    return _file(model | {"merges": _merges(vocabulary)}, added, pre_tokenizer=steps)


def longest_match(ids: Mapping[bytes, int], added: Sequence[AddedToken]) -> JsonObject:
    """Export a greedy longest-match vocabulary.

    tokenizer.json has no such model, so the hosts read `WordLevel` as meaning this one.
    """
    model = {"type": "WordLevel", "vocab": _in_byte_alphabet(ids), "unk_token": ""}
    return _file(model, added, pre_tokenizer=_BYTES)


def sentencepiece(
    serialized: bytes, added: Sequence[AddedToken], marks_first: bool, marks_later: bool
) -> JsonObject:
    """Export a SentencePiece model.

    `marks_first` says whether the word-start mark `▁` is put before the whole text, and
    `marks_later` whether it is put before each stretch that follows an added token.
    """
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)
    pieces, trainer = proto.pieces, proto.trainer_spec
    model: JsonObject = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.UNIGRAM:
        scored = [[each.piece, each.score] for each in pieces]
        model |= {"type": "Unigram", "vocab": scored, "unk_id": trainer.unk_id}
    else:
        ranks = {each.piece: -each.score for each in pieces if each.type == each.NORMAL}
        model |= {"type": "BPE", "unk_token": pieces[trainer.unk_id].piece, "fuse_unk": True}
        model |= {
            "vocab": {each.piece: n for n, each in enumerate(pieces)},
            "merges": _merges(ranks),
        }
    # User-defined pieces are matched whole, like added tokens, but begin no new stretch.
    whole = [(n, each.piece) for n, each in enumerate(pieces) if each.type == each.USER_DEFINED]
    spaces: list[JsonObject] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    spaces += [{"type": "Prepend", "prepend": _SPACE}] if marks_later else []
    first = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
    file = _file(
        model,
        [*added, *(AddedToken(name, token, special=False) for token, name in whole)],
        normalizer={"type": "Sequence", "normalizers": spaces},
        pre_tokenizer=first if marks_first and not marks_later else None,
    )
    for token in file["added_tokens"]:
        token["normalized"] = _SPACE in token["content"] and not token["special"]
    return file


def _in_byte_alphabet(ids: Mapping[bytes, int]) -> dict[str, int]:
    """The vocabulary with its pieces written in byte-level BPE's printable alphabet."""
    letters = {byte: letter for letter, byte in byte_alphabet().items()}
    return {piece.decode("latin-1").translate(letters): token for piece, token in ids.items()}


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """BPE merges: every way to join two pieces into a third, ordered by the third's rank."""
    pairs = ((piece[:at], piece[at:]) for piece in ranks for at in range(1, len(piece)))
    known = (pair for pair in pairs if pair[0] in ranks and pair[1] in ranks)
    return sorted(known, key=lambda pair: (ranks["".join(pair)], ranks[pair[0]], ranks[pair[1]]))


def _file(model: JsonObject, added: Sequence[AddedToken], **steps: JsonObject | None) -> JsonObject:
    flags = ("special", "lstrip", "rstrip")
    tokens = {
        token.id: {"id": token.id, "content": token.name, "single_word": False, "normalized": False}
        | {flag: getattr(token, flag) for flag in flags}
        for token in reversed(added)
    }
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return absent | steps | {"added_tokens": [tokens[n] for n in sorted(tokens)], "model": model}
