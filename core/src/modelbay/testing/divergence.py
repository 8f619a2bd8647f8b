"""Finds the first place at which a model's values leave those of transformers.

Parts are paired by their values, not by their names, so a plugin declares nothing for this. A part
is right if transformers computes the same rows anywhere in that block, or if a part that depends
on it is right.
"""

import collections
import json
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from modelbay.manifest import STATES
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.prepare import Prepared
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pack import pack_weights
from modelbay.quantization.schemes import SCHEMES
from modelbay.runtime.device import open_device
from modelbay.testing.reference import Activation, Reference
from modelbay.testing.results import EXACT
from modelbay.testing.running import error_of, running

_SAME = EXACT / 2  # A fault grows on its way to the logits, so it is looked for more closely.
_KINDS = {
    "Attention": "attention",
    "Experts": "experts",
    "GatedMLP": "MLP",
    "LayerNorm": "norm",
    "Linear": "projection",
    "MLP": "MLP",
    "RMSNorm": "norm",
}
_ADVICE = {
    "embedding": "Check what `embed` does besides the lookup: a scale, positions, a norm.",
    "norm": "Check its epsilon, RMSNorm against LayerNorm, its bias, and any offset of its gain.",
    "projection": "Check its bias, and the rules that make its matrix in parameter_map.",
    "activation": (
        "Check the activation, the bias, and if it is gated, that parameter_map puts the gate's "
        "rows before up's."
    ),
    "attention": (
        "Check the rope (`interleaved` pairing, theta, how much of a head turns, scaling), the "
        "window, the scale, the soft cap, and that qkv_proj holds all queries, then keys, then "
        "values."
    ),
    "experts": (
        "Check how many are chosen, `renormalize`, the activation, and that parameter_map puts "
        "each gate's rows before up's."
    ),
    "wiring": "Check the residual sums, their scales, and which value each part is given.",
    "head": "Check whether it is tied to the embedding, its bias, and any scale or soft cap.",
    "other": "Compare its `forward` with that of transformers.",
}


@attrs.frozen(kw_only=True)
class Divergence:
    block: int | None
    """`None` before and after the blocks."""
    part: str
    """Its kind: embedding, norm, attention, MLP, experts, projection, wiring, head..."""
    module: str
    """The plugin's name for the part."""
    detail: str | None = None
    """Where inside the part."""
    advice: str

    def __str__(self) -> str:
        place = f"the {self.part} ({self.module})" + (f", {self.detail}" if self.detail else "")
        block = "" if self.block is None else f"block {self.block}, in "
        return f"The first difference is in {block}{place}. {self.advice}"


def find_divergence(
    source: Source, reference: Reference, ids: Sequence[int], threads: int = 1
) -> Divergence | None:
    """For a model whose logits differ. `None` if transformers has no blocks to pair with ours."""
    scheme, device = SCHEMES["q0f32"], open_device("cpu")
    library = compile_library(source, scheme, device.target, extras=["taps"])
    taps = json.loads((library.folder / "taps.json").read_bytes())
    if not (names := reference.block_names(len(taps))):
        return None
    model = Prepared(
        source, scheme, device, library, pack_weights(source, scheme, library.manifest, threads)
    )
    with running(model, len(ids), threads=threads) as run:
        result = run.step(ids, 0, len(ids), outputs={STATES: range(len(ids))})
    streams, final = result.streams, result.outputs[STATES]

    *theirs, head = reference.activations(ids, [*names, reference.head_name()])
    for number, expected in enumerate(theirs[: len(taps)]):
        output = streams[f"{number}.output"]
        values = [streams[f"{number}.{tap}"] for tap in range(len(taps[number]))]
        if _is_among(output, [expected.output]):
            continue
        inside = reference.activations(ids, [names[number]], inside=True)
        if number == 0 and not _is_among(streams["embed.output"], _values_of(inside)):
            return _outside("embedding", "embed")
        return _within_block(number, taps[number], values, inside)
    if _is_among(final, [head.input]):
        return _outside("head", "head")
    return Divergence(block=None, part="final norm", module="finish", advice=_ADVICE["norm"])


def _outside(part: str, method: str) -> Divergence:
    return Divergence(block=None, part=part, module=method, advice=_ADVICE[part])


def _within_block(
    block: int, taps: list[dict[str, Any]], values: list[np.ndarray], inside: list[Activation]
) -> Divergence:
    known, fused, right = _values_of(inside), _fused_outputs(inside), set()
    for number, (tap, value) in enumerate(zip(taps, values, strict=True)):
        # A fused matrix may hold the rows of several of theirs, in another order.
        reordered = tap["kind"] == "Linear" and tap["side"] == "output"
        if _is_among(value, known) or (reordered and _is_among(np.sort(value), fused)):
            right |= {number, *tap["after"]}
    wrong = next((tap for number, tap in enumerate(taps) if number not in right), None)
    if wrong is None or (wrong["side"] == "input" and len(wrong["path"]) == 1):
        place = f"before {wrong['path'][0][0]}" if wrong else "after its last part"
        advice = _ADVICE["wiring"]
        return Divergence(block=block, part="wiring", module="forward", detail=place, advice=advice)

    (module, outer), (name, _) = wrong["path"][0], wrong["path"][-1]
    inner = name.removeprefix(f"{module}.")
    detail = f"at {inner}" if name != module else None
    kind = "activation" if wrong["activated"] else _KINDS.get(wrong["kind"])
    if wrong["side"] == "input":  # What the enclosing part computed by itself.
        detail, kind = f"before {inner}", _KINDS.get(wrong["path"][-2][1])
    advice = _ADVICE.get(kind or "other", _ADVICE["other"])
    if wrong["side"] == "output" and wrong["kind"] != "Linear":
        advice += " If that is right, check which value the block gives it."
    part = _KINDS.get(outer, outer)
    return Divergence(block=block, part=part, module=module, detail=detail, advice=advice)


def _values_of(activations: Sequence[Activation]) -> list[np.ndarray | None]:
    return [value for each in activations for value in (each.input, each.output)]


def _fused_outputs(activations: Sequence[Activation]) -> list[np.ndarray | None]:
    """The outputs of sibling modules that read the same rows, side by side, each row sorted."""
    groups = collections.defaultdict(list)
    for each in activations:
        if each.input is not None and each.output is not None:
            groups[each.name.rpartition(".")[0], each.input.tobytes()].append(each.output)
    return [np.sort(np.concatenate(outputs, axis=1)) for outputs in groups.values()]


def _is_among(ours: np.ndarray, candidates: Sequence[np.ndarray | None]) -> bool:
    return any(
        error_of(ours.reshape(theirs.shape), theirs) <= _SAME
        for theirs in candidates
        if theirs is not None and theirs.size == ours.size
    )
