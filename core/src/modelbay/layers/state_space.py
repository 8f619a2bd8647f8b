"""The state-space layer of Dao and Gu, "Transformers are SSMs" (2024)."""

import math

from tvm.relax.frontend.nn import Module, Parameter, Tensor, op

from modelbay.layers.batch import Batch
from modelbay.layers.formula import Formula
from modelbay.layers.linear import Linear
from modelbay.layers.norm import RMSNorm
from modelbay.layers.scan import CausalConv, Scan, State
from modelbay.layers.within_row import rowwise
from modelbay.plugin import StateSpaceSizes


def _step(
    state: Formula, x: Formula, b: Formula, c: Formula, dt: Formula, a: Formula, d: Formula
) -> tuple[Formula, Formula]:
    """The recurrence for one head and one token. `state` is [state size, head size]."""
    state = (dt * a).exp() * state + b.outer(dt * x)
    return state, c @ state + d * x


class StateSpace(Module):
    """The Mamba-2 mixer: a convolution, a scan, a gate and a norm. It keeps [tokens, width].

    `in_proj` holds the rows of the gate, x, B, C and the step sizes. `conv1d` is a `CausalConv`,
    and `dt_bias`, `A_log` and `D` have a value for each head. The gate comes before `norm`. For any
    other order, or with multipliers, write your own layer around a `Scan`.
    """

    def __init__(self, width: int, sizes: StateSpaceSizes, eps: float) -> None:
        self.sizes, heads = sizes, sizes.heads
        self._inner = inner = heads * sizes.head_size
        self._channels = channels = inner + 2 * sizes.groups * sizes.state_size
        self.in_proj = Linear(width, inner + channels + heads, bias=sizes.bias)
        self.conv1d = CausalConv(channels, sizes.conv_size, bias=sizes.conv_bias)
        self.dt_bias, self.A_log, self.D = (Parameter((heads,), "float32") for _ in range(3))
        self.scan = Scan(_step, State((sizes.state_size, sizes.head_size)), heads=heads)
        self.norm = RMSNorm(inner, eps, groups=sizes.groups)
        self.out_proj = Linear(inner, width, bias=sizes.bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, inner, channels = batch.tokens, self._inner, self._channels
        z, xbc, dt = op.split(self.in_proj(x), [inner, inner + channels], axis=1)
        xbc = rowwise(lambda row: row.activate(self.sizes.activation), self.conv1d(xbc, batch))
        x, b, c = op.split(xbc, [inner, (inner + channels) // 2], axis=1)
        b, c = (each.reshape(tokens, self.sizes.groups, -1) for each in (b, c))
        dt, a = rowwise(self._step_size, dt, self.dt_bias), op.negative(op.exp(self.A_log))
        y = self.scan(batch, x.reshape(tokens, self.sizes.heads, -1), b, c, dt, a, self.D)
        return self.out_proj(self.norm(y.reshape(tokens, -1) * op.silu(z)))

    def _step_size(self, dt: Formula, bias: Formula) -> Formula:
        dt, (least, most) = (dt + bias).softplus(), self.sizes.step_limits
        dt = dt.maximum(least) if least > 0 else dt
        return dt.minimum(most) if most < math.inf else dt
