"""Keeps control characters in a model's text from acting on the terminal."""

# A control character becomes the symbol for it, so that no escape sequence can begin.
_SYMBOLS: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    0x7F: "\N{SYMBOL FOR DELETE}",
    **dict.fromkeys(range(0x80, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): None,
}


def printable(text: str) -> str:
    return text.translate(_SYMBOLS)
