"""Chat formats for `--conv-template`, under the names that MLC-LLM gives them."""

import attrs

from modelbay.plugin import ChatFormat

_TURN = "<|{role}|>\n{content}<|end|>\n"
_PHI = ChatFormat(
    system="<|system|>\n{content}",
    default_system="You are a helpful digital assistant. Please provide safe, ethical and "
    "accurate information to the user.",
    user=_TURN,
    assistant=_TURN,
    reply="<|assistant|>\n",
    stops=["<|end|>", "<|endoftext|>"],
)

FORMATS = {"phi-3": attrs.evolve(_PHI, prefix=["<s>"]), "phi-4": _PHI}
