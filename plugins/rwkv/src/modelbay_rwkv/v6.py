"""RWKV-5 and 6: each head has a decaying state matrix. In RWKV-6, the decay and the token shift
depend on the input."""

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
)
from modelbay.plugin import Role
from modelbay_rwkv.config import RWKVConfig
from modelbay_rwkv.shift import mix, token_shift


def step(
    state: Formula, r: Formula, k: Formula, v: Formula, decay: Formula, bonus: Formula
) -> tuple[Formula, Formula]:
    """One token of WKV. `state` is [key size, value size]. `bonus`, the paper's u, weights the
    current token."""
    return decay[:, None] * state + k.outer(v), r @ state + (r * bonus * k).sum(keepdims=True) * v


class _TimeMixing(Module):
    """The part of time mixing that RWKV-5 and 6 share."""

    def __init__(self, config: RWKVConfig) -> None:
        width, inner, size = config.hidden_size, config.attention_size, config.head_size
        self.heads, self.shift = inner // size, token_shift()
        self.key, self.value, self.receptance = (Linear(width, inner) for _ in range(3))
        self.gate = Linear(width, inner, activation="silu")
        self.time_faaaa = Parameter((self.heads, size), "float32")
        self.wkv = Scan(step, State((size, size)), heads=self.heads)
        self.ln_x = LayerNorm(inner, config.head_norm_eps, groups=self.heads)
        self.output = Linear(inner, width)

    def attend(
        self, batch: Batch, decay: Tensor, k: Tensor, v: Tensor, r: Tensor, g: Tensor
    ) -> Tensor:
        """The state decays by exp(-exp(`decay`)). The others are the projections' inputs."""
        parts = self.receptance(r), self.key(k), self.value(v)
        r, k, v = (each.reshape(batch.tokens, self.heads, -1) for each in parts)
        y = self.wkv(batch, r, k, v, op.exp(op.negative(op.exp(decay))), self.time_faaaa)
        return self.output(self.ln_x(y.reshape(batch.tokens, -1)) * self.gate(g))


class FixedTimeMixing(_TimeMixing):
    """RWKV-5's time mixing, whose decay and token shift are learned constants."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        self.time_mix_key = Parameter((config.hidden_size,), "float32")
        self.time_mix_value = Parameter((config.hidden_size,), "float32")
        self.time_mix_receptance = Parameter((config.hidden_size,), "float32")
        self.time_mix_gate = Parameter((config.hidden_size,), "float32")
        self.time_decay = Parameter((self.heads, config.head_size), "float32")

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        shares = (
            self.time_mix_key,
            self.time_mix_value,
            self.time_mix_receptance,
            self.time_mix_gate,
        )
        return self.attend(batch, self.time_decay, *(mix(x, previous, each) for each in shares))


class TimeMixing(_TimeMixing):
    """RWKV-6's time mixing. `shares` holds the previous token's weights in the token shift, for the
    decay, k, v, r and the gate."""

    def __init__(self, config: RWKVConfig) -> None:
        super().__init__(config)
        width, inner, ranks = config.hidden_size, config.attention_size, config.ranks
        self.time_maa_x = Parameter((width,), "float32")
        self.shares = Parameter((5 * width,), "float32")
        self.shares_down = Linear(width, 5 * ranks.shares, role=Role.SENSITIVE)
        self.shares_up = Linear(ranks.shares, width, heads=5, role=Role.SENSITIVE)
        self.time_decay = Parameter((inner,), "float32")
        self.decay_down = Linear(width, ranks.decay, role=Role.SENSITIVE)
        self.decay_up = Linear(ranks.decay, inner, role=Role.SENSITIVE)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        changes = self.shares_up(op.tanh(self.shares_down(mix(previous, x, self.time_maa_x))))
        pairs = zip(op.split(self.shares, 5), op.split(changes, 5, axis=1), strict=True)
        w, *others = (mix(previous, x, share + change) for share, change in pairs)
        decay = self.time_decay + self.decay_up(op.tanh(self.decay_down(w)))
        return self.attend(batch, decay.reshape(batch.tokens, self.heads, -1), *others)


class ChannelMixing(Module):
    """RWKV-6's channel mixing. Its weights are the previous token's, where RWKV-4's are the current
    token's."""

    def __init__(self, width: int, inner: int) -> None:
        self.shift = token_shift()
        self.time_maa_k, self.time_maa_r = (Parameter((width,), "float32") for _ in range(2))
        self.key = Linear(width, inner, activation="relu2")
        self.value = Linear(inner, width)
        self.receptance = Linear(width, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        receptance = self.receptance(mix(previous, x, self.time_maa_r))
        return op.sigmoid(receptance) * self.value(self.key(mix(previous, x, self.time_maa_k)))
