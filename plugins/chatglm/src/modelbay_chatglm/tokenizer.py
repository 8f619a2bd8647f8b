"""The tokenizers: SentencePiece for ChatGLM2 and 3, and tiktoken for GLM-4.

Both files are named `tokenizer.model`, and each needs settings that only the publisher's code has.
"""

from modelbay.plugin import TokenizerReaders, Vocabulary

PREFIX = ("[gMASK]", "<sop>")
"""The tokens that start every text, in place of a BOS token."""
ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")

# Control tokens whose ids follow the SentencePiece vocabulary. The publisher names two of them
# `sop` and `eop`, which would match inside words such as "philosophy".
_ADDED_TOKENS = ("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", *ROLES)
_GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_vocabulary(readers: TokenizerReaders) -> Vocabulary:
    match readers.format():
        case "sentencepiece":
            plain = readers.sentencepiece(special={})
            first_id = plain.token_id(_ADDED_TOKENS[0]) or plain.size  # GGUF already lists them.
            special = {name: first_id + i for i, name in enumerate(_ADDED_TOKENS)}
            return readers.sentencepiece(special=special, prefix=PREFIX)
        case "tiktoken":
            return readers.tiktoken(pattern=_GLM4_PATTERN, prefix=PREFIX)
    return readers.default()
