"""What to look at when a part of a model is the first to differ from transformers."""

from modelbay.manifest.taps import Tap

KINDS = {
    "Attention": "attention",
    "CausalConv": "convolution",
    "ExpertMLPs": "experts",
    "Experts": "experts",
    "GatedMLP": "MLP",
    "LayerNorm": "norm",
    "Linear": "projection",
    "MLP": "MLP",
    "RMSNorm": "norm",
    "Recurrence": "scan",
    "Scan": "scan",
}
"""The kind of part that each layer class is, in the words of a report."""
ADVICE = {
    "embedding": "Check what `embed` does besides the lookup: a scale, positions, a norm.",
    "norm": "Check its epsilon, RMSNorm against LayerNorm, its bias, and any offset of its gain.",
    "projection": "Check its bias, and the rules that make its matrix in parameter_map.",
    "activation": (
        "Check the activation, the bias, and if it is gated, that parameter_map puts the gate's "
        "rows before up's."
    ),
    "attention": (
        "Check the rope (`interleaved` pairing, theta, how much of a head turns, scaling), the "
        "window, the scale, the soft cap, and that the queries, keys and values are cut from the "
        "rows that parameter_map gives them."
    ),
    "convolution": (
        "Check its bias, and that parameter_map makes its weight [size, channels] with a Transpose."
    ),
    "scan": (
        "Check the step, whether its output reads the old state or the new, the state's initial "
        "value, and how each input is made and in which order it is given."
    ),
    "experts": (
        "Check how many are chosen and by which scores, their weights (`renormalize`, a scale), "
        "the activation, and that parameter_map puts each gate's rows before up's."
    ),
    "wiring": "Check the residual sums, their scales, and which value each part is given.",
    "head": "Check whether it is tied to the embedding, its bias, and any scale or soft cap.",
    "other": (
        "Compare that part of `forward` with transformers: what goes in, a gate, an activation."
    ),
}
_OF_OPERATIONS = {"Attend": "attention", "Activation": "activation"}


def advice_for(tap: Tap, kind: str) -> str:
    """What to check if this tap is the first to differ. `kind` is the part that computed it."""
    kind = next((_OF_OPERATIONS[name] for name in tap.operations if name in _OF_OPERATIONS), kind)
    advice = ADVICE.get(kind, ADVICE["other"])
    if kind == "attention" and all(module != "Attention" for _, module in tap.path):
        advice += " Then check what is done to the result of `attend`, such as a gate."
    elif not tap.is_input and kind in ("norm", "convolution", "experts"):
        advice += " If that is right, check which value it is given."
    if tap.streams:
        advice += f" It reads the stream {' and '.join(tap.streams)}: check what is written there."
    return advice
