"""RWKV-7: each head's state matrix is updated by a delta rule, and later layers mix the first
layer's values into their own."""

import math

from modelbay.layers import (
    Batch,
    Formula,
    LayerNorm,
    Linear,
    Module,
    Parameter,
    Scan,
    State,
    Tensor,
    op,
    rowwise,
)
from modelbay.plugin import Role
from modelbay_rwkv.config import RWKVConfig
from modelbay_rwkv.shift import mix, token_shift

FIRST_VALUES = "first_values"


def step(
    state: Formula,
    r: Formula,
    k: Formula,
    v: Formula,
    decay: Formula,
    removal_key: Formula,
    rate: Formula,
) -> tuple[Formula, Formula]:
    """One token of WKV. `state` is [key size, value size]. What it holds under `removal_key` is
    removed at the in-context learning `rate`."""
    state = decay[:, None] * state - (removal_key * rate).outer(removal_key @ state) + k.outer(v)
    return state, r @ state


def l2_normalize(heads: Formula) -> Formula:
    return heads / (heads * heads).sum(keepdims=True).sqrt().maximum(1e-12)


class LowRank(Module):
    def __init__(self, width: int, rank: int, bias: bool = True) -> None:
        self.down = Linear(width, rank, role=Role.SENSITIVE)
        self.up = Linear(rank, width, bias=bias, role=Role.SENSITIVE)


class TimeMixing(Module):
    """RWKV-7's time mixing. `shares` holds the previous token's weights in the token shift, for r,
    the decay, k, v, the rate and the gate."""

    def __init__(self, config: RWKVConfig, first: bool) -> None:
        width, size, ranks = config.hidden_size, config.head_size, config.ranks
        self.heads, self.shift = width // size, token_shift()
        self.shares = Parameter((6 * width,), "float32")
        self.r_proj, self.k_proj, self.v_proj, self.o_proj = (
            Linear(width, width) for _ in range(4)
        )
        self.w_lora, self.a_lora = LowRank(width, ranks.decay), LowRank(width, ranks.rate)
        self.v_lora = None if first else LowRank(width, ranks.value)
        self.g_lora = LowRank(width, ranks.gate, bias=False)
        self.k_k, self.k_a, self.r_k = (Parameter((width,), "float32") for _ in range(3))
        self.wkv = Scan(step, State((size, size)), heads=self.heads)
        self.g_norm = LayerNorm(width, config.head_norm_eps, groups=self.heads)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        def heads(each: Tensor) -> Tensor:
            return each.reshape(batch.tokens, self.heads, -1)

        previous = self.shift(batch, x)
        xr, xw, xk, xv, xa, xg = (mix(previous, x, share) for share in op.split(self.shares, 6))
        r, k, v = self.r_proj(xr), self.k_proj(xk), self.values(xv, batch)
        decay = op.exp(op.sigmoid(self.w_lora.up(op.tanh(self.w_lora.down(xw)))) * -math.exp(-0.5))
        rate = op.sigmoid(self.a_lora.up(self.a_lora.down(xa)))
        removal_key = rowwise(l2_normalize, heads(k * self.k_k))
        k = k * ((rate - 1.0) * self.k_a + 1.0)
        y = self.wkv(batch, heads(r), heads(k), heads(v), heads(decay), removal_key, heads(rate))
        bonus = op.sum(heads(r * k * self.r_k), axis=2, keepdims=True) * heads(v)
        y = self.g_norm(y.reshape(batch.tokens, -1)) + bonus.reshape(batch.tokens, -1)
        return self.o_proj(y * self.g_lora.up(op.sigmoid(self.g_lora.down(xg))))

    def values(self, x: Tensor, batch: Batch) -> Tensor:
        """The value residual: every layer after the first mixes in the first layer's values."""
        v = self.v_proj(x)
        if self.v_lora is None:
            batch.streams[FIRST_VALUES] = v
            return v
        return mix(batch.streams[FIRST_VALUES], v, op.sigmoid(self.v_lora.up(self.v_lora.down(x))))


class ChannelMixing(Module):
    def __init__(self, width: int, inner: int) -> None:
        self.shift, self.x_k = token_shift(), Parameter((width,), "float32")
        self.key = Linear(width, inner, activation="relu2")
        self.value = Linear(inner, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.value(self.key(mix(self.shift(batch, x), x, self.x_k)))
