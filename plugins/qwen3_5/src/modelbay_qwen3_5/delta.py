"""The gated delta rule: Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024)."""

from modelbay.layers import (
    Batch,
    CausalConv,
    Formula,
    Linear,
    Module,
    Parameter,
    RMSNorm,
    Scan,
    State,
    Tensor,
    op,
    rowwise,
)
from modelbay.plugin import Role
from modelbay_qwen3_5.config import Qwen35Config


def delta_rule(
    memory: Formula, q: Formula, k: Formula, v: Formula, decay: Formula, beta: Formula
) -> tuple[Formula, Formula]:
    """One head and one token. `memory` is [key size, value size], and maps keys to values."""
    recalled = decay * (k @ memory)
    memory = decay * memory + k.outer(beta * (v - recalled))
    return memory, q @ memory


def l2_normalize(x: Formula) -> Formula:
    return x * (1 / ((x * x).sum(keepdims=True) + 1e-6).sqrt())


class GatedDeltaNet(Module):
    """Linear attention with a state matrix for each value head. Adjacent value heads share one
    query and key head."""

    def __init__(self, config: Qwen35Config) -> None:
        width, sizes = config.hidden_size, config.delta
        self.sizes, self.activation = sizes, config.activation
        self.keys = sizes.key_heads * sizes.key_size
        self.values = sizes.value_heads * sizes.value_size
        self.in_proj_qkvz = Linear(width, 2 * self.keys + 2 * self.values)
        self.in_proj_ba = Linear(width, 2 * sizes.value_heads, role=Role.SENSITIVE)
        self.conv1d = CausalConv(2 * self.keys + self.values, sizes.conv_size)
        self.A_log = Parameter((sizes.value_heads,), "float32")
        self.dt_bias = Parameter((sizes.value_heads,), "float32")
        memory = State((sizes.key_size, sizes.value_size))
        self.scan = Scan(delta_rule, memory, heads=sizes.value_heads)
        self.norm = RMSNorm(sizes.value_size, config.norm_eps)
        self.out_proj = Linear(self.values, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        tokens, sizes = batch.tokens, self.sizes
        qkv, z = op.split(self.in_proj_qkvz(x), [2 * self.keys + self.values], axis=1)
        qkv = rowwise(lambda row: row.activate(self.activation), self.conv1d(qkv, batch))
        q, k, v = op.split(qkv, [self.keys, 2 * self.keys], axis=1)
        q, k = (rowwise(l2_normalize, each.reshape(tokens, -1, sizes.key_size)) for each in (q, k))
        v, z = (each.reshape(tokens, -1, sizes.value_size) for each in (v, z))

        b, a = op.split(self.in_proj_ba(x), 2, axis=1)
        decay = op.exp(op.negative(op.exp(self.A_log)) * op.softplus(a + self.dt_bias))
        y = self.scan(batch, q * sizes.key_size**-0.5, k, v, decay, op.sigmoid(b))
        return self.out_proj((self.norm(y) * op.silu(z)).reshape(tokens, -1))
