"""RWKV-4: time mixing is a decaying weighted average in each channel."""

from modelbay.layers import Batch, Channel, Linear, Module, Parameter, Recurrence, Tensor, op
from modelbay_rwkv.shift import mix, token_shift

State = tuple[Channel, ...]


def _wkv(
    state: State, key: Channel, value: Channel, decay: Channel, bonus: Channel
) -> tuple[Channel, State]:
    """One token of WKV: the average of the values, weighted by exp(key) and decayed over time.

    Both sums are stored divided by exp(peak), so that they cannot overflow.
    """
    numerator, denominator, peak = state

    def add(old_exponent: Channel, new_exponent: Channel) -> State:
        top = old_exponent.maximum(new_exponent)
        old, new = (old_exponent - top).exp(), (new_exponent - top).exp()
        return old * numerator + new * value, old * denominator + new, top

    above, below, _ = add(peak, key + bonus)
    return above / below, add(peak - decay.exp(), key)


class TimeMixing(Module):
    def __init__(self, width: int, inner: int) -> None:
        self.shift = token_shift()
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
        key = self.key(mix(x, previous, self.time_mix_key))
        value = self.value(mix(x, previous, self.time_mix_value))
        receptance = self.receptance(mix(x, previous, self.time_mix_receptance))
        average = self.wkv(batch, key, value, self.time_decay, self.time_first)
        return self.output(op.sigmoid(receptance) * average)


class ChannelMixing(Module):
    def __init__(self, width: int, inner: int) -> None:
        self.shift = token_shift()
        self.time_mix_key = Parameter((width,), "float32")
        self.time_mix_receptance = Parameter((width,), "float32")
        self.key = Linear(width, inner, activation="relu2")
        self.value = Linear(inner, width)
        self.receptance = Linear(width, width)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        previous = self.shift(batch, x)
        key = self.key(mix(x, previous, self.time_mix_key))
        receptance = self.receptance(mix(x, previous, self.time_mix_receptance))
        return op.sigmoid(receptance) * self.value(key)
