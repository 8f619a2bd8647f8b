"""Feed-forward networks."""

from tvm.relax.frontend.nn import Module, Tensor

from modelbay.layers.linear import Linear, shard_between
from modelbay.plugin import Role


class GatedMLP(Module):
    """`down(activation(gate(x)) * up(x))`. `gate_up_proj` holds the gate's rows, then up's."""

    def __init__(self, width: int, inner: int, activation: str, *, bias: bool = False) -> None:
        self.gate_up_proj = Linear(width, inner, bias=bias, activation=activation, gated=True)
        self.down_proj = Linear(inner, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return _through(self.gate_up_proj, self.down_proj, x)


class MLP(Module):
    """`fc2(activation(fc1(x)))`, back to `width` unless `outputs` is given."""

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
        return _through(self.fc1, self.fc2, x)


def _through(up: Linear, down: Linear, x: Tensor) -> Tensor:
    """A shard takes a run of the inner columns."""
    if (shard := shard_between(up, down)) and (span := shard.share(up.outputs)):
        return down._of_some_inputs(up._some_outputs(x, shard, [span]), shard, span)
    return down(up(x))
