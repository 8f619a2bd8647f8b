"""RWKV-4: each channel keeps a decaying average of the past, in place of attention."""

from modelbay.layers import (
    Batch,
    Channel,
    Embedding,
    Head,
    LanguageModel,
    LayerNorm,
    Linear,
    Module,
    ModuleList,
    Parameter,
    Recurrence,
    Tensor,
    op,
)
from modelbay_rwkv.config import RWKVConfig

State = tuple[Channel, ...]


def _wkv(
    state: State, key: Channel, value: Channel, decay: Channel, bonus: Channel
) -> tuple[Channel, State]:
    """The average of the values, weighted by exp(key). The sums are kept over exp(peak)."""
    numerator, denominator, peak = state

    def add(old_exponent: Channel, new_exponent: Channel) -> State:
        top = old_exponent.maximum(new_exponent)
        old, new = (old_exponent - top).exp(), (new_exponent - top).exp()
        return old * numerator + new * value, old * denominator + new, top

    above, below, _ = add(peak, key + bonus)
    return above / below, add(peak - decay.exp(), key)


def _token_shift() -> Recurrence:
    return Recurrence(lambda state, x: (state[0], (x,)), initial=[0.0])


def _mix(x: Tensor, previous: Tensor, share: Tensor) -> Tensor:
    return previous + (x - previous) * share


class TimeMixing(Module):
    def __init__(self, width: int, inner: int) -> None:
        self.shift = _token_shift()
        self.time_mix_key = Parameter((width,), "float32")
        self.time_mix_value = Parameter((width,), "float32")
        self.time_mix_receptance = Parameter((width,), "float32")
        self.key = Linear(width, inner)
        self.value = Linear(width, inner)
        self.receptance = Linear(width, inner)
        self.time_decay = Parameter((inner,), "float32")
        self.time_first = Parameter((inner,), "float32")
        self.wkv = Recurrence(_wkv, initial=[0.0, 0.0, -1e38])
        self.output = Linear(inner, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        key = self.key(_mix(x, previous, self.time_mix_key))
        value = self.value(_mix(x, previous, self.time_mix_value))
        receptance = self.receptance(_mix(x, previous, self.time_mix_receptance))
        average = self.wkv(batch, key, value, self.time_decay, self.time_first)
        return self.output(op.sigmoid(receptance) * average)


class ChannelMixing(Module):
    def __init__(self, width: int, inner: int) -> None:
        self.shift = _token_shift()
        self.time_mix_key = Parameter((width,), "float32")
        self.time_mix_receptance = Parameter((width,), "float32")
        self.key = Linear(width, inner, activation="relu2")
        self.value = Linear(inner, width)
        self.receptance = Linear(width, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        key = self.key(_mix(x, previous, self.time_mix_key))
        receptance = self.receptance(_mix(x, previous, self.time_mix_receptance))
        return op.sigmoid(receptance) * self.value(key)


class Block(Module):
    def __init__(self, config: RWKVConfig) -> None:
        width = config.hidden_size
        self.ln1 = LayerNorm(width, config.norm_eps)
        self.attention = TimeMixing(width, config.attention_size)
        self.ln2 = LayerNorm(width, config.norm_eps)
        self.feed_forward = ChannelMixing(width, config.intermediate_size)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.attention(self.ln1(x), batch)
        return x + self.feed_forward(self.ln2(x), batch)


class RWKV(LanguageModel):
    def __init__(self, config: RWKVConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.pre_ln = LayerNorm(config.hidden_size, config.norm_eps)
        self.layers = ModuleList([Block(config) for _ in range(config.layers)])
        self.norm = LayerNorm(config.hidden_size, config.norm_eps)
        tied_to = self.embed_tokens if config.tied else None
        self.lm_head = Head(config.hidden_size, config.vocab_size, tied_to=tied_to)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.pre_ln(self.embed_tokens(tokens))
