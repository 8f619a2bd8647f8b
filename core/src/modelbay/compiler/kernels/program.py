"""The formulas that are fused into a kernel as its prologue and epilogue."""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from modelbay.compiler.kernels.builder import TensorSpec, Value, let
from modelbay.layers.formula import (
    Argument,
    Elementwise,
    Formula,
    Number,
    ReshapeTerm,
    Shape,
    in_order,
)

RESULT = Argument(-1)
"""In an epilogue, the result of the kernel's own operation."""


@attrs.frozen
class ProgramInput:
    """A float32 tensor that formulas read. The n-th is their `Argument(n)`."""

    shape: Shape
    """The shape of one row if `per_row`, and otherwise of the whole tensor."""
    per_row: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@attrs.frozen(kw_only=True)
class Program:
    """A kernel's fused prologue and epilogue, and the tensors that they read."""

    sources: tuple[ProgramInput, ...]
    inputs: tuple[Formula, ...] = ()
    """The prologue: each operand of the kernel's operation, for one row."""
    output: Formula
    """The epilogue: one row of what the kernel writes."""

    def specs(self, rows: Value) -> list[TensorSpec]:
        return [
            (f"source{n}", (rows, each.size) if each.per_row else each.shape, "float32")
            for n, each in enumerate(self.sources)
        ]

    @property
    def has_epilogue(self) -> bool:
        output = self.output.inputs[0] if isinstance(self.output.op, ReshapeTerm) else self.output
        return output.op != RESULT


def evaluate(
    x: Formula,
    arguments: Sequence[Value],
    functions: Mapping[str, Callable[..., Value]],
    number: Callable[[float], Value],
) -> Value:
    """Emit an elementwise formula whose arguments the kernel already holds in registers."""
    values: dict[Formula, Value] = {}
    for each in in_order([x]):
        match each.op:
            case Argument(which):
                values[each] = arguments[which]
            case Number(constant):
                values[each] = number(constant)
            case Elementwise(function):
                values[each] = let(functions[function](*(values[e] for e in each.inputs)))
    return values[x]
