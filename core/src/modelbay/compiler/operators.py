"""Translates the Relax operators that can be fused into formulas."""

import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

from modelbay.layers.formula import Formula, ReshapeTerm, TopK, elementwise, sliced

_ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": lambda a, b: (a <= b) * (a >= b),
    "maximum": Formula.maximum,
    "minimum": Formula.minimum,
    "square": lambda x: x * x,
    **{name: getattr(Formula, name) for name in ("exp", "log", "sqrt", "floor", "tanh", "sigmoid")},
    **{
        f"nn.{name}": lambda x, name=name: elementwise(name, x)
        for name in ("silu", "gelu", "gelu_tanh", "relu")
    },
}


def constant_of(value: relax.Expr) -> np.ndarray | None:
    tensor = getattr(value, "value", None)
    return tensor.numpy() if isinstance(tensor, tvm.runtime.Tensor) else None


def as_primitives(
    call: tvm.ir.Call,
    inputs: Sequence[Formula],
    dtypes: Sequence[str],
    item: int | None,
    has_rows: bool,
) -> Formula | None:
    """The formula for one row of a call's result, or of the `item`-th element of that result.

    It is `None` if the operator mixes rows or is unknown here. Formulas hold booleans and indices
    as floats.
    """
    name, about, x = call.op.name.removeprefix("relax."), call.attrs, inputs[0]
    if name == "astype":
        source = x.inputs[0] if isinstance(x.op, ReshapeTerm) else x
        exact = dtypes[0] in ("bool", "int32") and str(about.dtype) == "float32"
        return x if exact or (isinstance(source.op, TopK) and str(about.dtype) == "int32") else None
    if name == "where" and list(dtypes[1:]) == ["float32"] * 2:
        return x.where(*inputs[1:])
    if set(dtypes) != {"float32"}:
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*inputs)
    if name == "nn.softplus":
        return x.softplus() if about.beta == 1 and about.threshold >= 20 else None
    if name in ("expand_dims", "squeeze"):
        return _reshaped(x, call, has_rows)
    axis = _only_axis(about, x.ndim)
    if axis is None or (has_rows and axis == -x.ndim):
        return None
    match name:
        case "sum" | "max" | "mean":
            return getattr(x, name)(axis, keepdims=bool(about.keepdims))
        case "nn.softmax":
            return x.softmax(axis)
        case "concat" if len({each.shape[0] for each in inputs}) == 1 or not has_rows:
            return Formula.concat(inputs, axis)
        case "split" if item is not None:
            start, stop = _sections(about.indices_or_sections, x.shape[axis])[item]
            return sliced(x, axis, start, stop) if 0 <= start < stop <= x.shape[axis] else None
        case "nn.rms_norm" if axis == -1:
            return _unit(x, about.epsilon) * inputs[1]
        case "nn.layer_norm" if axis == -1 and about.center and about.scale:
            return _unit(x - x.mean(keepdims=True), about.epsilon) * inputs[1] + inputs[2]
    return None


def _unit(x: Formula, eps: float) -> Formula:
    return x * (1 / ((x * x).mean(keepdims=True) + eps).sqrt())


def _only_axis(about: object, ndim: int) -> int | None:
    """The one axis that an operator works along, counted from the end."""
    axis = getattr(about, "axis", getattr(about, "axes", None))
    axes = [] if axis is None else [axis] if isinstance(axis, int) else list(axis)
    return int(axes[0]) % ndim - ndim if len(axes) == 1 and ndim else None


def _sections(cuts: tirx.IntImm | Sequence[tirx.IntImm], size: int) -> list[tuple[int, int]]:
    if isinstance(cuts, tirx.IntImm):
        each = -(-size // cuts.value)
        return [(n * each, min(size, (n + 1) * each)) for n in range(cuts.value)]
    return list(itertools.pairwise([0, *map(int, cuts), size]))


def _reshaped(x: Formula, call: tvm.ir.Call, has_rows: bool) -> Formula | None:
    sizes = list(call.ty.shape)
    if has_rows and not (sizes and tvm_ffi.structural_equal(sizes[0], call.args[0].ty.shape[0])):
        return None
    return x.reshape(*(x.shape[:1] if has_rows else ()), *map(int, sizes[has_rows:]))
