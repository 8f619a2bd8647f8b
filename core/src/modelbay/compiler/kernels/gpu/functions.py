"""Scalar exp, activations and the other elementwise functions of formulas, for GPUs."""

import math
import operator
from collections.abc import Callable

from tvm import tirx

from modelbay.compiler.kernels.builder import Value, bits, let, maximum, minimum, select
from modelbay.compiler.kernels.gpu.ir import integer, real, word


def exp(x: Value) -> Value:
    """e**x, clamped at e**80: WebGPU and Metal leave the result of an overflow undefined."""
    return tirx.exp(select(x > real(80), real(80), x))


def finite(number: float) -> Value:
    """A constant, clamped to float32's finite range, because WGSL has no infinity."""
    return real(min(max(number, -3.4e38), 3.4e38))


def select_float(test: Value, then: Value, otherwise: Value) -> Value:
    """`select` for floats. TVM analyzes a plain `select` of floats as a range of integers, and
    fails where the result is multiplied."""
    return tirx.if_then_else(test, then, otherwise)


def tanh(x: Value) -> Value:
    return real(1) - real(2) / (exp(let(x * real(2))) + real(1))


def sort_key(x: Value) -> Value:
    """An integer that sorts as `x` does, with NaN above all. Floats have no total order."""
    whole = let(bits("int32", x))
    size = let(minimum(whole & 0x7FFFFFFF, INFINITY_KEY + 1))
    return let(select(tirx.all(whole < 0, size <= INFINITY_KEY), integer(0) - size, size))


def from_sort_key(order: Value) -> Value:
    """The float that has this `sort_key`."""
    size = let(bits("float32", maximum(order, integer(0) - order)))
    return let(select(order < 0, real(0) - size, size))


INFINITY_KEY = 0x7F800000
"""The `sort_key` of infinity."""


def _times_sigmoid(x: Value, argument: Value) -> Value:
    return x / (exp(let(real(0) - argument)) + real(1))


def _gelu(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, since only CUDA and OpenCL have erf."""
    size = let(maximum(x, real(0) - x))
    t = let(real(1) / (size * real(0.3275911 / math.sqrt(2)) + real(1)))
    series = real(0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + real(coefficient)) * t
    return _relu(x) - size * real(0.5) * series * tirx.exp(x * x * real(-0.5))


def _gelu_tanh(x: Value) -> Value:
    cubic = x * (x * x * real(0.044715) + real(1))
    return _times_sigmoid(x, cubic * real(2 * math.sqrt(2 / math.pi)))


def _relu(x: Value) -> Value:
    return select(x < real(0), real(0), x)


_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "quick_gelu": lambda x: _times_sigmoid(x, x * real(1.702)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "relu2": lambda x: _relu(x) * _relu(x),
}


def _bfloat16(x: Value) -> Value:
    """Round a float32 to bfloat16's precision: to the nearest, ties to even."""
    whole = let(bits("uint32", x))
    rounded = whole + word(0x7FFF) + (whole >> word(16) & word(1))
    return bits("float32", rounded >> word(16) << word(16))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **_ACTIVATIONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": maximum,
    "minimum": minimum,
    "less": lambda a, b: select(a < b, real(1), real(0)),
    "less_equal": lambda a, b: select(a <= b, real(1), real(0)),
    "where": lambda test, a, b: select_float(test == real(0), b, a),
    "exp": lambda x: tirx.exp(select(x > real(88.7), real(88.7), x)),
    "tanh": tanh,
    "log": tirx.log,
    "sqrt": tirx.sqrt,
    "floor": tirx.floor,
    "bfloat16": _bfloat16,
}
"""The implementation of each `Elementwise` function, by name."""
