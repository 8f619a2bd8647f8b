"""Mamba-2: Dao and Gu, "Transformers are SSMs" (2024)."""

from modelbay.layers import (
    Batch,
    CausalConv,
    Formula,
    Linear,
    Module,
    Parameter,
    Scan,
    State,
    Tensor,
    op,
    rowwise,
)
from modelbay_granite.config import GraniteConfig, Mamba


def selective_step(
    state: Formula, x: Formula, b: Formula, c: Formula, dt: Formula, a: Formula, d: Formula
) -> tuple[Formula, Formula]:
    """One head and one token. `state` is [state size, head size]."""
    state = (dt * a).exp() * state + b.outer(dt * x)
    return state, c @ state + d * x


class GroupRMSNorm(Module):
    """Each group of neighbouring channels is normalized by itself."""

    def __init__(self, width: int, groups: int, eps: float) -> None:
        self.weight, self.groups, self.eps = Parameter((width,), "float32"), groups, eps

    def forward(self, x: Tensor) -> Tensor:
        def unit(groups: Formula) -> Formula:
            return groups / ((groups * groups).mean(keepdims=True) + self.eps).sqrt()

        tokens = x.shape[0]
        return rowwise(unit, x.reshape(tokens, self.groups, -1)).reshape(tokens, -1) * self.weight


class Mamba2(Module):
    """Each head has a state. The heads of a group share B and C."""

    def __init__(self, config: GraniteConfig, sizes: Mamba) -> None:
        self.sizes, self.activation = sizes, config.activation
        self.inner = sizes.heads * sizes.head_size
        self.channels = self.inner + 2 * sizes.groups * sizes.state_size
        outputs = self.inner + self.channels + sizes.heads
        self.in_proj = Linear(config.hidden_size, outputs, bias=sizes.bias)
        self.conv1d = CausalConv(self.channels, sizes.conv_size, bias=sizes.conv_bias)
        self.dt_bias = Parameter((sizes.heads,), "float32")
        self.A_log = Parameter((sizes.heads,), "float32")
        self.D = Parameter((sizes.heads,), "float32")
        state = State((sizes.state_size, sizes.head_size))
        self.scan = Scan(selective_step, state, heads=sizes.heads)
        self.norm = GroupRMSNorm(self.inner, sizes.groups, config.norm_eps)
        self.out_proj = Linear(self.inner, config.hidden_size, bias=sizes.bias)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, sizes = batch.tokens, self.sizes
        z, xbc, dt = op.split(self.in_proj(x), [self.inner, self.inner + self.channels], axis=1)
        xbc = rowwise(lambda row: row.activate(self.activation), self.conv1d(xbc, batch))
        x, b, c = op.split(xbc, [self.inner, (self.inner + self.channels) // 2], axis=1)
        b, c = (each.reshape(tokens, sizes.groups, -1) for each in (b, c))
        dt, a = op.softplus(dt + self.dt_bias), op.negative(op.exp(self.A_log))
        y = self.scan(batch, x.reshape(tokens, sizes.heads, -1), b, c, dt, a, self.D)
        return self.out_proj(self.norm(y.reshape(tokens, -1) * op.silu(z)))
