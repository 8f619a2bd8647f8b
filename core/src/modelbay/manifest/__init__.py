"""What the compiler tells the runtime about a library, so that a warm start builds no model."""

import itertools
from collections.abc import Collection, Iterable
from typing import Self

import attrs
from cattrs.preconf.json import make_converter
from cattrs.strategies import configure_tagged_union

from modelbay.manifest.inputs import Angles, Factor, Input, Kept, RowInput, StateTensor, StepInput
from modelbay.manifest.rope import Rope
from modelbay.manifest.states import CacheGroup, PagedState, SlotState
from modelbay.manifest.weights import CUT_UNIT as CUT_UNIT
from modelbay.manifest.weights import Cut as Cut
from modelbay.manifest.weights import ParameterInfo as ParameterInfo
from modelbay.manifest.weights import Weight as Weight
from modelbay.target import PAGE

SUM_SHARDS, JOIN_SHARDS = "shards.sum", "shards.join"
"""The names of the all-reduce and the all-gather that a shard's library calls. Its worker supplies
them."""
LOGITS, STATES, SCORES, TOKENS = "logits", "states", "scores", "tokens"
"""The entry points that the engine knows. `TOKENS` samples a token from the logits."""
FEATURES, FED_BACK = "features", "fed_back"
"""The input streams of a draft head. For each token it gets the model's features of the previous
token, or else the head's own "states" for that token, fed back. `FEATURES` also names the model's
entry point that returns those features: the inputs of selected blocks."""


def share_of(size: int, rank: int, count: int) -> tuple[int, int]:
    """The range (start, stop) of `size` outputs or inputs that shard `rank` of `count` holds."""
    units = -(-size // CUT_UNIT)
    start, stop = (min(units * each // count * CUT_UNIT, size) for each in (rank, rank + 1))
    return start, stop


@attrs.frozen(kw_only=True)
class Call:
    """A function of the library. It takes `inputs`, then `weights`, and returns a tuple."""

    function: str
    inputs: list[Input]
    weights: list[int]
    """Indices into the manifest's weights."""
    outputs: list[str]
    """The names of the streams that the function writes."""
    number: int = -1
    """The call's index within a step."""

    @property
    def states(self) -> list[int]:
        return [each.number for each in self.inputs if isinstance(each, StateTensor)]


@attrs.frozen(kw_only=True)
class StepSignature:
    """The signature of the library's function `step(runs, bound, *inputs, *streams) -> streams`.

    For each call, `runs` holds 1 to run it or 0 to skip it. `bound` holds the call's arguments that
    are the same in every step: block numbers, states and LoRA factors in the order of its inputs,
    then weights. An argument that no running call reads may be `None`.
    """

    calls: int
    inputs: list[StepInput]
    streams: dict[str, int]
    """For each stream, the index of the last call that reads it; `calls` if the host reads it."""


@attrs.frozen(kw_only=True)
class Manifest:
    """Describes a compiled library: its functions, and the weights and states that they take."""

    plugin: str
    quantization: str = ""
    """Set by the library's user, since quantizations with the same layout share a library."""
    target: str
    parameters: list[ParameterInfo]
    weights: list[Weight]
    states: list[PagedState | SlotState]
    windows: list[int | None]
    """The sliding window of each cache group, even if this part of the model has no layer in it."""
    whole_sequences: bool = False
    """Whether a layer attends without a KV cache, so that a sequence must run as one chunk."""
    skipping_block: int = -1
    """The block that computes attention only for the `KeptRows`, or -1."""
    step: StepSignature
    embed: Call | None
    """A pipeline stage may have no `embed`, or no entry points."""
    blocks: list[Call]
    entry_points: dict[str, Call]
    widths: dict[str, int]
    """The width of each entry point's output rows."""
    picture: Call | None
    """The vision tower, which is called separately from the steps."""

    @property
    def calls(self) -> list[Call]:
        """The calls of a step, in order."""
        return [*filter(None, [self.embed]), *self.blocks, *self.entry_points.values()]

    @property
    def ropes(self) -> list[Rope]:
        inputs = (each.of if isinstance(each, Kept) else each for each in self.step.inputs)
        return [each.rope for each in inputs if isinstance(each, Angles)]

    @property
    def weight_offsets(self) -> list[int]:
        """Where each weight starts in the weights' file. Kernels need 64-byte alignment."""
        sizes = (-(-weight.nbytes // 64) * 64 for weight in self.weights)
        return list(itertools.accumulate(sizes, initial=0))[:-1]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @property
    def factors(self) -> list[Factor]:
        """The LoRA adapters' factors, which are not in the weights' file."""
        inputs = (each for call in self.calls for each in call.inputs)
        return list(dict.fromkeys(each for each in inputs if isinstance(each, Factor)))

    @property
    def loaded_bytes(self) -> int:
        """The size of the weights and the LoRA adapters together."""
        return self.weight_bytes + 4 * sum(factor.words for factor in self.factors)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        paged = [state for state in self.states if isinstance(state, PagedState)]
        return [
            CacheGroup(window, sum(state.nbytes for state in paged if state.window == window))
            for window in self.windows
        ]

    @property
    def slot_bytes(self) -> int:
        return sum(state.nbytes for state in self.states if isinstance(state, SlotState))

    def state_bytes(self, tokens: int) -> int:
        """The bytes of KV cache and recurrent state that a sequence of `tokens` holds in decode."""

        def pages(window: int | None) -> int:
            return -(-min(tokens, window + PAGE if window else tokens) // PAGE)

        return self.slot_bytes + sum(pages(g.window) * g.page_bytes for g in self.cache_groups)

    def keeping(
        self,
        blocks: Iterable[int] = (),
        *,
        embed: bool = False,
        entry_points: bool = False,
        picture: bool = False,
    ) -> Self:
        """A copy with only the chosen calls, and the weights and states that those use."""
        weights: dict[int, int] = {}
        states: dict[int, int] = {}

        def renumbered(each: Input) -> Input:
            if isinstance(each, StateTensor):
                return StateTensor(states.setdefault(each.number, len(states)))
            return each

        def kept(call: Call) -> Call:
            numbers = [weights.setdefault(number, len(weights)) for number in call.weights]
            return attrs.evolve(call, inputs=list(map(renumbered, call.inputs)), weights=numbers)

        return attrs.evolve(
            self,
            embed=kept(self.embed) if embed and self.embed else None,
            picture=kept(self.picture) if picture and self.picture else None,
            blocks=[kept(self.blocks[number]) for number in blocks],
            entry_points={n: kept(call) for n, call in self.entry_points.items() if entry_points},
            weights=[self.weights[number] for number in weights],
            states=[self.states[number] for number in states],
        )

    def without_weights(self, numbers: Collection[int]) -> Self:
        """A copy that describes a weights file without these weights. Its calls are invalid."""
        names = {self.weights[number].parameter for number in numbers}
        return attrs.evolve(
            self,
            weights=[each for number, each in enumerate(self.weights) if number not in numbers],
            parameters=[each for each in self.parameters if each.names[0] not in names],
        )

    def to_json(self) -> str:
        return _JSON.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return _JSON.loads(text, cls)


_JSON = make_converter(prefer_attrib_converters=True)
for _union in (RowInput, StepInput, Input, PagedState | SlotState):
    configure_tagged_union(_union, _JSON, tag_name="kind")
