"""Vector forms of exp and the activations. The C library's work on one value at a time."""

import math
from collections.abc import Callable, Sequence

from modelbay.compiler.kernels.builder import Value, bits, let, maximum, minimum
from modelbay.compiler.kernels.cpu.ir import fma, lanes_of, splat, vector_type

_POWER_OF_TWO = (0.00132647, 0.00967151, 0.05550734, 0.24022242, 0.69314698, 1.0)
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small float's nearest integer in the low bits.


def _like(x: Value, number: float) -> Value:
    return splat(float(number), lanes_of(x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = _like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, _like(x, coefficient))
    return result


def exp(x: Value) -> Value:
    """e**x within 1e-6 of itself, and exactly 1 at 0. It levels off at 2**-80 and 2**80."""
    lanes = lanes_of(x)
    floats, ints = vector_type("float32", lanes), vector_type("int32", lanes)
    power = let(minimum(maximum(x * _like(x, math.log2(math.e)), _like(x, -80)), _like(x, 80)))
    rounded = let(bits(ints, power + _like(x, _ROUNDER)))
    whole = let(rounded - splat(0x4B400000, lanes, "int32"))
    fraction = let(power - whole.astype(floats))
    shifted = whole << splat(23, lanes, "int32")
    return let(bits(floats, bits(ints, _polynomial(fraction, _POWER_OF_TWO)) + shifted))


def tanh(x: Value) -> Value:
    return _like(x, 1) - _like(x, 2) / (exp(x * _like(x, 2)) + _like(x, 1))


def _times_sigmoid(x: Value, argument: Value) -> Value:
    return x / (exp(argument * _like(x, -1)) + _like(x, 1))


def _gelu(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26 gives the normal distribution's tail."""
    size = let(maximum(x, x * _like(x, -1)))
    t = let(_like(x, 1) / fma(size, _like(x, 0.3275911 / math.sqrt(2)), _like(x, 1)))
    series = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    tail = let(_polynomial(t, series) * t * exp(x * x * _like(x, -0.5)))
    return fma(size * _like(x, -0.5), tail, _relu(x))


def _gelu_tanh(x: Value) -> Value:
    cubic = x * fma(x * x, _like(x, 0.044715), _like(x, 1))
    return _times_sigmoid(x, cubic * _like(x, 2 * math.sqrt(2 / math.pi)))


def _relu(x: Value) -> Value:
    return maximum(x, _like(x, 0))


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "quick_gelu": lambda x: _times_sigmoid(x, x * _like(x, 1.702)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "relu2": lambda x: _relu(x) * _relu(x),
}
