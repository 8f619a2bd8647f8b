"""The two tokenizers. Both are called `tokenizer.model`, and each needs facts that no file has."""

from modelbay.plugin import TokenizerReaders, Vocabulary

PREFIX = ("[gMASK]", "<sop>")
"""Starts every text, in place of a BOS token."""
ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")

# The publisher calls two of these `sop` and `eop`, which would be found inside "philosophy".
_AFTER_THE_PIECES = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *ROLES)
_GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_vocabulary(readers: TokenizerReaders) -> Vocabulary:
    match readers.format():
        case "sentencepiece":
            plain = readers.sentencepiece(special={})
            pieces = plain.token_id(_AFTER_THE_PIECES[0]) or plain.size  # A GGUF file has them.
            special = {name: pieces + i for i, name in enumerate(_AFTER_THE_PIECES)}
            return readers.sentencepiece(special=special, prefix=PREFIX)
        case "tiktoken":
            return readers.tiktoken(pattern=_GLM4_PATTERN, prefix=PREFIX)
    return readers.default()
