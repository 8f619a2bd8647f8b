"""Layers that carry a state of fixed size from one token to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import attrs
from tvm.relax.frontend.nn import Module, Parameter, Tensor

from modelbay.layers.batch import Batch
from modelbay.layers.formula import Formula, Shape, argument, as_formula, broadcast, elementwise
from modelbay.layers.operations import Recur, emit, fixed_shape, has_rows_of

Channel = Formula
"""A `Formula` in the step of a `Recurrence`, where it stands for one channel's value."""


def _as_shape(sizes: Sequence[int]) -> Shape:
    return tuple(map(int, sizes))


@attrs.frozen
class State:
    """One tensor that a scan keeps for each head of each sequence."""

    shape: Shape = attrs.field(converter=_as_shape)
    initial: float = 0.0
    """The value of every element before a sequence's first token."""
    dtype: Literal["float32", "bfloat16"] = attrs.field(
        default="float32", validator=attrs.validators.in_(("float32", "bfloat16"))
    )
    """A bfloat16 state is rounded after every token, and takes half the memory on a CPU."""


class Scan(Module):
    """Runs `step(state, *inputs) -> (new_state, output)` along each sequence, for each head.

    The step is for one token and one head, and takes and returns `Formula`s. `state` is a `State`,
    or a tuple of them; the step then gets and returns a tuple.

    `forward(batch, *inputs)` returns [tokens, heads, *output.shape]. An input is
    [tokens, n, ...], or [n, ...] if it is the same for every token. `n` divides `heads`, and
    `heads / n` neighbouring heads share one entry. Without `heads`, no tensor has that axis.
    Shards divide the heads among them. Linear attention is:

        def step(memory, q, k, v):
            memory = memory + k.outer(v)
            return memory, q @ memory

        scan = Scan(step, State((key_size, value_size)), heads=heads)

    It is fastest where the columns of the state, along its last axis, do not mix: as here, where
    sums run over the rows. Each thread then keeps a few columns in its cache.
    """

    def __init__(
        self,
        step: Callable[..., tuple[Any, Formula]],
        state: State | Sequence[State],
        *,
        heads: int | None = None,
    ) -> None:
        self.step, self.heads, self._single = step, heads, isinstance(state, State)
        self.states = (state,) if isinstance(state, State) else tuple(state)

    def forward(self, batch: Batch, *inputs: Tensor) -> Tensor:
        operation = self._operation(batch, inputs)
        heads = [self.heads] if self.heads else []
        return emit(operation, inputs, [batch.tokens, *heads, *operation.output.shape])

    def _operation(self, batch: Batch, inputs: Sequence[Tensor]) -> Recur:
        states, per_token = self.states, tuple(has_rows_of(x, batch.tokens) for x in inputs)
        shapes = [fixed_shape(x, skip=varies) for x, varies in zip(inputs, per_token, strict=True)]
        if not any(per_token):
            raise ValueError("a scan needs an input of [tokens, ...]")
        if self.heads:
            for x, shape in zip(inputs, shapes, strict=True):
                if not shape or self.heads % shape[0]:
                    raise ValueError(
                        f"a scan over {self.heads} heads takes [tokens, n, ...] or [n, ...] with "
                        f"an n that divides {self.heads}, but got {x}"
                    )
            shapes = [shape[1:] for shape in shapes]
        before = tuple(argument(number, state.shape) for number, state in enumerate(states))
        arguments = (argument(number, shape) for number, shape in enumerate(shapes, len(states)))
        after, output = self.step(before[0] if self._single else before, *arguments)
        after = [after] if self._single else after
        if not isinstance(after, Sequence) or len(after) != len(states):
            raise ValueError(f"a step must return (a state of {len(states)}, its output)")
        updates = []
        for state, value in zip(states, after, strict=True):
            value = broadcast(as_formula(value), state.shape)
            updates.append(value if state.dtype == "float32" else elementwise(state.dtype, value))
        return Recur(
            heads=self.heads,
            initial=tuple(float(state.initial) for state in states),
            dtypes=tuple(state.dtype for state in states),
            updates=tuple(updates),
            output=as_formula(output),
            per_token=per_token,
        )


class Recurrence(Module):
    """A `Scan` in which each channel has a few numbers of state, and channels do not mix.

    `step(state, *inputs) -> (output, new_state)` takes `Channel`s; the state is a tuple that starts
    as `initial`. `forward(batch, *inputs)` takes [tokens, width], or [width] for an input that is
    the same for every token, and returns [tokens, width]. This gives each token the row before it:

        shift = Recurrence(lambda state, x: (state[0], (x,)), initial=[0.0])
        previous = shift(batch, x)
    """

    def __init__(
        self, step: Callable[..., tuple[Channel, Sequence[Channel]]], *, initial: Sequence[float]
    ) -> None:
        self.step, self.initial = step, tuple(initial)

    def forward(self, batch: Batch, *inputs: Tensor) -> Tensor:
        shape = next((x.shape for x in inputs if x.ndim == 2), None)
        if shape is None or any(x.ndim > 2 or x.shape[-1] != shape[1] for x in inputs):
            raise ValueError(f"Recurrence takes [tokens, width] and [width], but got {inputs}")

        def step(state: tuple[Formula, ...], *values: Formula) -> tuple[Sequence[Formula], Formula]:
            output, after = self.step(state, *values)
            return after, broadcast(as_formula(output), (shape[1],))

        states = [State([shape[1]], initial) for initial in self.initial]
        return Scan(step, states).forward(batch, *inputs)


class CausalConv(Module):
    """A causal depthwise convolution over the last `size` tokens. It keeps [tokens, channels].

    `weight` is [size, channels], the oldest token's row first. For PyTorch's depthwise
    [channels, 1, size], map it with `Reshape(name, (-1, size))` and `Transpose(name)`.
    """

    def __init__(self, channels: int, size: int, *, bias: bool = False) -> None:
        self.weight = Parameter((size, channels), "float32")
        self.bias = Parameter((channels,), "float32") if bias else None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        size, channels = self.weight.shape
        if x.ndim != 2 or x.shape[1] != channels:
            raise ValueError(f"CausalConv takes [tokens, {channels}], but got {x}")
        if size == 1:
            y = x * self.weight
        else:
            y = Scan(self._step, State((size - 1, channels))).forward(batch, x, self.weight)
        return y if self.bias is None else y + self.bias

    @staticmethod
    def _step(past: Formula, x: Formula, weight: Formula) -> tuple[Formula, Formula]:
        window = Formula.concat([past, x[None]], 0)
        return window[1:], (window * weight).sum(0)
