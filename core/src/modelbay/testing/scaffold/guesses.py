"""What tensor names cannot tell about a model's maths, and what the scaffold assumes instead."""

from typing import Literal

import attrs

from modelbay.testing.scaffold.keys import ConfigKeys
from modelbay.testing.scaffold.layout import TensorLayout

NORMS = {
    "sandwich": (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
    "sequential": ("input_layernorm", "post_attention_layernorm"),
    "post-norm": ("post_attention_layernorm", "post_feedforward_layernorm"),
    "parallel": ("input_layernorm",),
    "bare": (),
}
"""The norms of each layout of a block."""
_BLOCKS = {
    "sequential": "each part reads a normed x, and its result is added to x",
    "parallel": "the attention and the MLP read the same normed x, since a block has one norm",
    "post-norm": "each part's result is normed before it is added, since no norm precedes it",
    "sandwich": "each part is normed both before and after",
    "bare": "no norm, since a block has no tensor for one. It may have one without weights",
}


@attrs.frozen
class GuessedDesign:
    norm: Literal["RMSNorm", "LayerNorm"]
    block: str
    positions: Literal["rope", "learned"]
    remarks: dict[str, str]
    """The text of the `GUESS` comment that the generated code gets, by topic."""


def guess(keys: ConfigKeys, layout: TensorLayout) -> GuessedDesign:
    block = _block(layout)
    remarks = {"block": f"{_BLOCKS[block]}."}
    centred = layout.has("norm.bias") or layout.has("input_layernorm.bias")
    named = (keys.value("norm_eps") is not None) and keys.name["norm_eps"].startswith("layer")
    if centred:
        remarks["norm"] = "LayerNorm, since the norms have a bias. An RMSNorm may have one too."
    elif named:
        remarks["norm"] = (
            f'LayerNorm without a bias, since the key is "{keys.name["norm_eps"]}". Some families '
            "call an RMSNorm's epsilon that."
        )
    else:
        remarks["norm"] = (
            "RMSNorm. A LayerNorm without a bias has the same tensors, and so has a norm that "
            "stores its gain minus 1 (offset=1)."
        )
    if not layout.has("^norm.weight"):
        remarks["finish"] = "there is no final norm, since the checkpoint has no tensor for one."
    if learned := layout.has("^embed_positions"):
        remarks["rope"] = "no rope, since there is a table of positions, counted from 0."
    else:
        doubt = "" if keys.has_rope else " The config has no key for it: there may be no rope."
        remarks["rope"] = (
            "rope in every layer, pairing the two halves of a head. Some families pair neighbours "
            f"(interleaved=True), turn only a part (fraction=) or default to another theta.{doubt}"
        )
    if not layout.in_every_block("self_attn"):
        having = ", ".join(map(str, layout.blocks_with("self_attn"))) or "none"
        remarks["mixer"] = (
            f"attention in every block, although the checkpoint has its tensors only in: {having}. "
            "Write the other blocks' mixer, and let the config choose."
        )
    if keys.windowed:
        remarks["window"] = "every layer has the window. In some families only some do."
    if not keys.value("norm_eps"):
        remarks["epsilon"] = "the norms' epsilon, for which the config has no key."
    if not keys.value("activation"):
        remarks["activation"] = "the activation, for which the config has no key."
    norm: Literal["RMSNorm", "LayerNorm"] = "LayerNorm" if centred or named else "RMSNorm"
    return GuessedDesign(norm, block, "learned" if learned else "rope", remarks)


def _block(layout: TensorLayout) -> str:
    """The first block layout in `NORMS` whose norms every block of the checkpoint has."""
    fitting = (name for name, norms in NORMS.items() if all(map(layout.in_every_block, norms)))
    return next(fitting)
