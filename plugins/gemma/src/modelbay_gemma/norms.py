"""Rules for the norms: a checkpoint stores the gain minus 1, llama.cpp and MLC-LLM the gain."""

from modelbay.plugin import Shift

_IN_BLOCK = ("input", "post_attention", "pre_feedforward", "post_feedforward")
SUBTRACT_ONE = tuple(
    Shift(name, -1) for name in ("norm", "q_norm", "k_norm", *(f"{n}_layernorm" for n in _IN_BLOCK))
)
