"""Finds the first place at which a model's activations differ from those of transformers.

The model is compiled with taps, which expose the values inside each block. Parts are paired by
their values, not by their names, so a plugin declares nothing for this. A part is right if
transformers computes the same rows anywhere in that block, or if a part that depends on it is
right.
"""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

import attrs
import numpy as np

from modelbay.manifest import STATES
from modelbay.manifest.taps import Tap
from modelbay.pipeline.library.compile import compile_library
from modelbay.pipeline.prepare import Prepared
from modelbay.pipeline.source import Source
from modelbay.pipeline.weights.pack import pack_weights
from modelbay.quantization.schemes import SCHEMES
from modelbay.runtime.device import open_device
from modelbay.testing.advice import ADVICE, KINDS, advice_for
from modelbay.testing.reference import Activation, Reference
from modelbay.testing.results import EXACT
from modelbay.testing.running import error_of, running

_SAME = EXACT / 2  # Errors grow on their way to the logits, so this tolerance is tighter.
_MOST_FUSED = 6


@attrs.frozen(kw_only=True)
class Divergence:
    """The first part of a model that differs from transformers, and what to check there."""

    block: int | None
    """The block's index, or `None` for a part before or after the blocks."""
    part: str
    """The kind of part: embedding, norm, attention, MLP, experts, projection, wiring, head..."""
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
    """Locate the first difference in a model whose outputs are known to differ.

    Returns `None` if transformers has no list of blocks to pair with ours.
    """
    scheme, device = SCHEMES["q0f32"], open_device("cpu")
    library = compile_library(source, scheme, device.target, extras=["taps"])
    blocks = json.loads((library.folder / "taps.json").read_bytes())
    if not (names := reference.block_names(len(blocks))):
        return None
    model = Prepared(
        source, scheme, device, library, pack_weights(source, scheme, library.manifest, threads)
    )
    wanted = {STATES: range(len(ids))} if STATES in library.manifest.entry_points else {}
    with running(model, len(ids), threads=threads) as run:
        result = run.step(ids, 0, len(ids), outputs=wanted)

    theirs = reference.activations(ids, names)
    for number, (taps, expected) in enumerate(zip(blocks, theirs, strict=False)):
        values = [result.streams[f"{number}.{tap}"] for tap in range(len(taps))]
        if _is_among(values[-1], [expected.output]):
            continue
        inside = reference.activations(ids, [names[number]], inside=True)
        if number == 0 and not _is_among(result.streams["embed.output"], _values_of(inside)):
            return _outside("embedding", "embed")
        between = reference.intermediates(ids, names[number], {value.size for value in values})
        return _within_block(number, [Tap(**tap) for tap in taps], values, inside, between)
    if wanted and not _is_among(result.outputs[STATES], [reference.states(ids)]):
        return Divergence(block=None, part="final norm", module="finish", advice=ADVICE["norm"])
    return _outside("head", "head")


def _outside(part: str, method: str) -> Divergence:
    return Divergence(block=None, part=part, module=method, advice=ADVICE[part])


def _within_block(
    block: int,
    taps: list[Tap],
    values: list[np.ndarray],
    inside: list[Activation],
    between: list[np.ndarray],
) -> Divergence:
    """Find the first wrong tap of a block.

    `values` are our taps' values. `inside` holds what transformers' modules in the block read and
    wrote, and `between` the other tensors that it computed there.
    """
    known, right = [*_values_of(inside), *between], set[int]()
    for tap, value in zip(taps[:-1], values, strict=False):
        # A fused matrix may hold the rows of several of theirs, in another order.
        fused = _fused_outputs(inside, value.size) if _is_product(tap) else ()
        if _is_among(value, known) or _is_among(np.sort(value), fused):
            right.update(tap.after)
    number = min(set(range(len(taps) - 1)) - right, default=len(taps) - 1)
    wrong = taps[number]
    if _is_product(wrong) and wrong.given is not None:
        # The input may be at fault: transformers has that value too, but then changes it.
        given, sizes = values[wrong.given], (values[wrong.given].size, values[number].size)
        alike = [each.input for each in inside if each.sizes == sizes]
        if alike and not _is_among(given, alike):
            earlier = taps[wrong.given]
            wrong = attrs.evolve(earlier, path=wrong.path, is_input=True)
    if not wrong.path or (wrong.is_input and len(wrong.path) == 1):
        detail = f"before {wrong.path[0][0]}" if wrong.path else "after its last part"
        advice = advice_for(wrong, "wiring")
        return Divergence(
            block=block, part="wiring", module="forward", detail=detail, advice=advice
        )

    (module, outer), (name, _) = wrong.path[0], wrong.path[-1]
    place = f"{'before' if wrong.is_input else 'at'} {name.removeprefix(f'{module}.')}"
    # A module's input was computed by the enclosing module, so that one gets the blame.
    advice = advice_for(wrong, KINDS.get(wrong.path[-2 if wrong.is_input else -1][1], "other"))
    return Divergence(
        block=block,
        part=KINDS.get(outer, outer),
        module=module,
        detail=place if name != module else None,
        advice=advice,
    )


def _is_product(tap: Tap) -> bool:
    return bool(tap.path) and not tap.is_input and tap.path[-1][1] == "Linear"


def _values_of(activations: Sequence[Activation]) -> list[np.ndarray | None]:
    return [value for each in activations for value in (each.input, each.output)]


def _fused_outputs(activations: Sequence[Activation], size: int) -> Iterator[np.ndarray]:
    """What a fused matrix of ours could give: the joined outputs of sibling modules that read the
    same input. Each row is sorted, so that the order of the columns does not matter."""
    groups = collections.defaultdict(list)
    for each in activations:
        if each.input is not None and each.output is not None:
            groups[each.name.rpartition(".")[0], each.input.tobytes()].append(each.output)
    for outputs, count in itertools.product(groups.values(), range(1, _MOST_FUSED + 1)):
        for some in itertools.combinations(outputs[: 2 * _MOST_FUSED], count):
            if sum(output.size for output in some) == size:
                yield np.sort(np.concatenate(some, axis=1))


def _is_among(ours: np.ndarray, candidates: Iterable[np.ndarray | None]) -> bool:
    return any(
        error_of(ours.reshape(theirs.shape), theirs) <= _SAME
        for theirs in candidates
        if theirs is not None and theirs.size == ours.size
    )
