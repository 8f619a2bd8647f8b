"""Layers that hold a matrix. These are the weights that get quantized."""

from tvm.relax.frontend.nn import Module, Parameter, Tensor

from modelbay.layers.operations import Lookup, Project, check_rows, emit
from modelbay.plugin import Role


def _matrix(rows: int, columns: int, role: Role) -> Parameter:
    weight = Parameter((rows, columns), "float32")
    weight.attrs["role"] = role
    return weight


class Linear(Module):
    """`activation(x @ weight.T + bias)`: [tokens, inputs] to [tokens, outputs].

    `weight` is stored as [outputs, inputs]. If `gated`, it has twice the rows: first the gate's,
    then the value's, and the result is `activation(gate) * value`. With `heads`, it stacks one such
    matrix for each head, and maps [tokens, heads * inputs] to [tokens, heads * outputs].
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        activation: str | None = None,
        gated: bool = False,
        heads: int = 1,
        role: Role = Role.BODY,
    ) -> None:
        rows = heads * (2 * outputs if gated else outputs)
        self.inputs, self.outputs = heads * inputs, heads * outputs
        self.operation = Project(activation, gated, heads)
        self.weight = _matrix(rows, inputs, role)
        self.bias = Parameter((rows,), "float32") if bias else None

    def forward(self, x: Tensor) -> Tensor:
        check_rows(self, x, self.inputs)
        return emit(self.operation, [x, self.weight, self.bias], [x.shape[0], self.outputs])


class Embedding(Module):
    """One learned row for each id: int32 [tokens] to [tokens, width]."""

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
