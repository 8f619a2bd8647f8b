"""State that each channel carries from one token to the next, in place of keys and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from tvm.relax.frontend.nn import Module, Tensor

from modelbay.layers.batch import Batch
from modelbay.layers.operations import Recur, emit


@attrs.frozen
class Channel:
    """One channel's value inside a step. It has `+ - * /`, `exp()` and `maximum(other)`."""

    _formula: tuple[Any, ...]

    def exp(self) -> Channel:
        return _apply("exp", self)

    def maximum(self, other: Channel | float) -> Channel:
        return _apply("maximum", self, other)

    def __neg__(self) -> Channel:
        return _apply("multiply", self, -1.0)

    def __add__(self, other: Channel | float) -> Channel:
        return _apply("add", self, other)

    def __sub__(self, other: Channel | float) -> Channel:
        return _apply("subtract", self, other)

    def __rsub__(self, other: float) -> Channel:
        return _apply("subtract", other, self)

    def __mul__(self, other: Channel | float) -> Channel:
        return _apply("multiply", self, other)

    def __truediv__(self, other: Channel | float) -> Channel:
        return _apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Channel:
        return _apply("divide", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _formula(value: Channel | float) -> tuple[Any, ...]:
    return value._formula if isinstance(value, Channel) else ("number", float(value))


def _apply(name: str, *operands: Channel | float) -> Channel:
    return Channel((name, *map(_formula, operands)))


class Recurrence(Module):
    """Runs `step(state, *inputs) -> (output, new_state)` along each sequence, channel by channel.

    A state is a tuple of `Channel`s, which starts as `initial`. `forward(batch, *inputs)` takes
    tensors of [tokens, width], or of [width] for one that is the same for every token. This
    gives each token the row before it:

        shift = Recurrence(lambda state, x: (state[0], (x,)), initial=[0.0])
        previous = shift(batch, x)
    """

    def __init__(
        self, step: Callable[..., tuple[Channel, Sequence[Channel]]], *, initial: Sequence[float]
    ) -> None:
        self.step, self.initial = step, tuple(map(float, initial))

    def forward(self, batch: Batch, *inputs: Tensor) -> Tensor:
        shape = next((x.shape for x in inputs if x.ndim == 2), None)
        if shape is None or any(x.ndim > 2 or x.shape[-1] != shape[1] for x in inputs):
            raise ValueError(f"Recurrence takes [tokens, width] and [width], but got {inputs}")
        state = tuple(Channel(("state", number)) for number in range(len(self.initial)))
        output, after = self.step(state, *(Channel(("input", n)) for n in range(len(inputs))))
        if len(after) != len(state):
            raise ValueError(f"A step must return a state of {len(state)}, as `initial` has")
        operation = Recur(self.initial, _formula(output), tuple(map(_formula, after)))
        return emit(operation, [batch._rows(), batch._table(), batch._pages(), *inputs], shape)
