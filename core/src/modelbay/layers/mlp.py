"""Feed-forward networks."""

from tvm.relax.frontend.nn import Module, Tensor

from modelbay.layers.linear import Linear
from modelbay.plugin import Role


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`, which keeps the shape [tokens, width].

    `gate_up_proj` holds the gate's rows, then up's.
    """

    def __init__(
        self, width: int, inner: int, activation: str, *, bias: bool = False, role: Role = Role.BODY
    ) -> None:
        self.gate_up_proj = Linear(
            width, inner, bias=bias, activation=activation, gated=True, role=role
        )
        self.down_proj = Linear(inner, width, bias=bias, role=role)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))


class MLP(Module):
    """`fc2(activation(fc1(x)))`: [tokens, width] to [tokens, outputs], by default `width`."""

    def __init__(
        self,
        width: int,
        inner: int,
        activation: str,
        *,
        bias: bool = True,
        outputs: int | None = None,
        role: Role = Role.BODY,
    ) -> None:
        self.fc1 = Linear(width, inner, bias=bias, activation=activation, role=role)
        self.fc2 = Linear(inner, outputs or width, bias=bias, role=role)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x))
