"""Vectorized exp, activations and the other elementwise functions of formulas.

The C library's functions work on one value at a time.
"""

import math
import operator
from collections.abc import Callable, Sequence

from tvm import tirx

from modelbay.compiler.kernels.builder import Value, bits, let, maximum, minimum, select
from modelbay.compiler.kernels.cpu.ir import fma, lanes_of, llvm, splat, vector_type

_POWER_OF_TWO = (0.00132647, 0.00967151, 0.05550734, 0.24022242, 0.69314698, 1.0)
_ROUGH_POWER = (0.05500893, 0.24221097, 0.69328293, 1.0)
_LOG2_TAIL = (
    2.83348101e-05,
    -0.000727023372,
    0.00793997054,
    -0.0531906291,
    -0.458939305,
    -1.15114583,
    -0.99999886,
)
"""A polynomial fitted to log2 of the normal distribution's tail probability, from 0 to 6."""
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small float's nearest integer in the low bits.


def _like(x: Value, number: float) -> Value:
    """A constant vector with as many lanes as `x`."""
    return splat(float(number), lanes_of(x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = _like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, _like(x, coefficient))
    return result


def exp(x: Value, limit: int = 80) -> Value:
    """e**x with a relative error below 1e-6, and exactly 1 at 0.

    The result is clamped between 2**-limit and 2**limit. The default keeps products of it clear of
    subnormal numbers, which are slow.
    """
    power = minimum(maximum(x * _like(x, math.log2(math.e)), _like(x, -limit)), _like(x, limit))
    return _exp2(let(power))


def _exp2(power: Value) -> Value:
    """2**power, for a power from -127 to 127."""
    lanes = lanes_of(power)
    floats, ints = vector_type("float32", lanes), vector_type("int32", lanes)
    rounded = let(bits(ints, power + _like(power, _ROUNDER)))
    whole = let(rounded - splat(0x4B400000, lanes, "int32"))
    fraction = let(power - whole.astype(floats))
    shifted = whole << splat(23, lanes, "int32")
    return let(bits(floats, bits(ints, _polynomial(fraction, _POWER_OF_TWO)) + shifted))


def rough_exp2(x: Value) -> Value:
    """2**x for x up to 127, with a relative error below 1e-4. Below -126.5 it is zero."""
    lanes, power = lanes_of(x), let(maximum(x, _like(x, -127)))
    rounded = let(power + _like(x, _ROUNDER + 127))
    fraction = let(power - (rounded - _like(x, _ROUNDER + 127)))
    whole = bits(vector_type("int32", lanes), rounded) << splat(23, lanes, "int32")
    return let(_polynomial(fraction, _ROUGH_POWER) * bits(vector_type("float32", lanes), whole))


def tanh(x: Value) -> Value:
    return _like(x, 1) - _like(x, 2) / (exp(x * _like(x, 2)) + _like(x, 1))


def _times_sigmoid(x: Value, argument: Value) -> Value:
    return x / (exp(argument * _like(x, -1)) + _like(x, 1))


def _gelu(x: Value) -> Value:
    """GELU as relu(x) - |x| * Q(|x|), where Q is the normal distribution's tail probability."""
    whole = let(llvm(x.ty.dtype, "fabs", x))
    size = let(minimum(whole, _like(x, 6)))
    relu = fma(x, _like(x, 0.5), whole * _like(x, 0.5))  # Unlike a maximum, it keeps a NaN.
    return fma(size * _like(x, -1), _exp2(let(_polynomial(size, _LOG2_TAIL))), relu)


def _gelu_tanh(x: Value) -> Value:
    cubic = x * fma(x * x, _like(x, 0.044715), _like(x, 1))
    return _times_sigmoid(x, cubic * _like(x, 2 * math.sqrt(2 / math.pi)))


def _relu(x: Value) -> Value:
    return maximum(x, _like(x, 0))


_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: _times_sigmoid(x, x),
    "quick_gelu": lambda x: _times_sigmoid(x, x * _like(x, 1.702)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": _relu,
    "relu2": lambda x: _relu(x) * _relu(x),
}


def _full_exp(x: Value) -> Value:
    """exp over float32's whole range: it underflows to 0, overflows to infinity and keeps a NaN."""
    inside = select(x < _like(x, 88), exp(x, 127), x * _like(x, 3e38))
    return select(x < _like(x, -86), _like(x, 0), inside)


def _bfloat16(x: Value) -> Value:
    """Round a float32 to bfloat16's precision: to the nearest, ties to even."""
    lanes = lanes_of(x)
    word, each = let(bits(vector_type("uint32", lanes), x)), lambda n: splat(n, lanes, "uint32")
    rounded = word + each(0x7FFF) + (word >> each(16) & each(1)) >> each(16) << each(16)
    return bits(vector_type("float32", lanes), rounded)


def _truth(condition: Value, like: Value) -> Value:
    return select(condition, _like(like, 1), _like(like, 0))


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **_ACTIVATIONS,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": maximum,
    "minimum": minimum,
    "less": lambda a, b: _truth(a < b, a),
    "less_equal": lambda a, b: _truth(a <= b, a),
    "where": lambda test, a, b: select(tirx.EQ(test, _like(test, 0)), b, a),
    "exp": _full_exp,
    "tanh": tanh,
    "log": lambda x: llvm(x.ty.dtype, "log", x),
    "sqrt": lambda x: llvm(x.ty.dtype, "sqrt", x),
    "floor": lambda x: llvm(x.ty.dtype, "floor", x),
    "bfloat16": _bfloat16,
}
"""The implementation of each `Elementwise` function, by name."""
