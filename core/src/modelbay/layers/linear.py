"""Layers that hold a matrix. These are the weights that get quantized."""

from collections.abc import Sequence

from tvm.relax.frontend.nn import Module, Parameter, Tensor

from modelbay.layers.operations import Lookup, Project, check_rows, emit
from modelbay.layers.sharding import Shard, Span, current_shard, joined, summed, widened
from modelbay.manifest import CUT_UNIT
from modelbay.plugin import Role


def _matrix(rows: int, columns: int, role: Role) -> Parameter:
    weight = Parameter((rows, columns), "float32")
    weight.attrs["role"] = role
    return weight


class Linear(Module):
    """`activation(x @ weight.T + bias)`, with `weight` stored as [outputs, inputs].

    If `gated`, `weight` has twice the rows: the gate's, which are activated, then the value's.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        role: Role = Role.BODY,
    ) -> None:
        rows = 2 * outputs if gated else outputs
        self.inputs, self.outputs = inputs, outputs
        self.operation = Project(activation, gated)
        self.weight = _matrix(rows, inputs, role)
        self.bias = Parameter((rows,), "float32") if bias else None

    def forward(self, x: Tensor) -> Tensor:
        check_rows(self, x, self.inputs)
        return emit(self.operation, [x, self.weight, self.bias], [x.shape[0], self.outputs])

    def _some_outputs(self, x: Tensor, shard: Shard, spans: Sequence[Span]) -> Tensor:
        check_rows(self, x, self.inputs)
        halves = (0, self.outputs) if self.operation.gated else (0,)
        rows = [(half + start, half + stop) for half in halves for start, stop in spans]
        bias = None if self.bias is None else shard.part(self.bias, rows)
        width = sum(stop - start for start, stop in spans)
        return emit(self.operation, [x, shard.part(self.weight, rows), bias], [x.shape[0], width])

    def _of_some_inputs(self, x: Tensor, shard: Shard, span: Span) -> Tensor:
        """The whole result, where each shard has its `span` of the inputs."""
        start, stop = span
        first, last = start - start % CUT_UNIT, min(stop + -stop % CUT_UNIT, self.inputs)
        x = widened(x, start - first, last - stop)
        weight = shard.part(self.weight, columns=(first, last))
        bias = self.bias if shard.rank == 0 else None
        return summed(emit(self.operation, [x, weight, bias], [x.shape[0], self.outputs]))


def shard_between(first: Module, second: Module) -> Shard | None:
    """The shard being traced, if what lies between two layers can be split.

    A plugin may have put layers of its own in their place.
    """
    plain = type(first) is type(second) is Linear and second.operation == Project(None, False)
    return current_shard() if plain else None


class Embedding(Module):
    """One learned row for each id."""

    def __init__(self, count: int, width: int) -> None:
        self.weight = _matrix(count, width, Role.EMBEDDING)

    def forward(self, ids: Tensor) -> Tensor:
        return emit(Lookup(), [ids, self.weight], [ids.shape[0], self.weight.shape[1]])


class Head(Linear):
    """Hidden states to logits. With `tied_to`, it shares that embedding's matrix."""

    def __init__(
        self, width: int, vocab_size: int, *, bias: bool = False, tied_to: Embedding | None = None
    ) -> None:
        super().__init__(width, vocab_size, bias=bias, role=Role.HEAD)
        if tied_to is not None:
            self.weight = tied_to.weight

    def forward(self, x: Tensor) -> Tensor:
        if (shard := current_shard()) and (span := shard.share(self.outputs)):
            return joined(self._some_outputs(x, shard, [span]), self.outputs)
        return super().forward(x)
