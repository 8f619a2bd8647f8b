"""A mixture of experts."""

import attrs
from tvm.relax.frontend.nn import Module, Tensor

from modelbay.layers.linear import Linear
from modelbay.layers.operations import Mix, emit
from modelbay.layers.sharding import current_shard, summed
from modelbay.plugin import Role


class Experts(Module):
    """`count` gated MLPs, of which a router chooses `chosen` for each token. Only those are read.

    Their outputs are weighted by the softmax of `gate`; with `renormalize`, over the chosen ones
    alone. `experts.gate_up_proj` and `experts.down_proj` hold the rows of one expert after
    another, as the rules `Fuse` and then `Stack` leave them.
    """

    def __init__(
        self, width: int, inner: int, activation: str, *, count: int, chosen: int, renormalize: bool
    ) -> None:
        if chosen > count:
            raise ValueError(f"Experts cannot choose {chosen} of {count}")
        self.operation = Mix(count, chosen, renormalize, inner, activation)
        self.gate = Linear(width, count, role=Role.ROUTER)
        self.experts = Module()
        self.experts.gate_up_proj = Linear(width, count * inner, activation=activation, gated=True)
        self.experts.down_proj = Linear(inner, count * width)

    def forward(self, x: Tensor) -> Tensor:
        mix, up, down = self.operation, self.experts.gate_up_proj, self.experts.down_proj
        if not (shard := current_shard()) or not (span := shard.share(mix.inner)):
            return emit(mix, [x, self.gate(x), up.weight, down.weight], x.shape)
        # A shard takes the same columns of every expert, so each has equal work for any token.
        start, stop = span
        rows = [(n * mix.inner + start, n * mix.inner + stop) for n in range(2 * mix.count)]
        matrices = shard.part(up.weight, rows), shard.part(down.weight, columns=span)
        narrow = attrs.evolve(mix, inner=stop - start)
        return summed(emit(narrow, [x, self.gate(x), *matrices], x.shape))
