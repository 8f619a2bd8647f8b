"""A checkpoint stores a norm's gain less 1. llama.cpp and MLC-LLM store the gain itself."""

from modelbay.plugin import Shift

_IN_BLOCK = ("input", "post_attention", "pre_feedforward", "post_feedforward")
LESS_ONE = tuple(
    Shift(name, -1) for name in ("norm", "q_norm", "k_norm", *(f"{n}_layernorm" for n in _IN_BLOCK))
)
