"""A recurrence's formulas as expressions."""

import operator
from collections.abc import Callable
from typing import Any

import attrs

from modelbay.compiler.kernels.builder import Value, let, maximum

_FUNCTIONS: dict[str, Any] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": maximum,
}


@attrs.frozen(eq=False)
class Formulas:
    known: dict[tuple[Any, ...], Value]
    """At first the states and the inputs; then also each formula that was evaluated."""
    exp: Callable[[Value], Value]
    number: Callable[[float], Value]

    def evaluate(self, formula: tuple[Any, ...]) -> Value:
        name, *operands = formula
        if name == "number":
            return self.number(operands[0])
        if formula not in self.known:
            function = self.exp if name == "exp" else _FUNCTIONS[name]
            self.known[formula] = let(function(*map(self.evaluate, operands)))
        return self.known[formula]
