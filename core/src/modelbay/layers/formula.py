"""Maths on small tensors of fixed shape, recorded as a graph that the compiler turns into loops.

A scan's step, an expert's activation and the work on one token's row are all such formulas.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType

import attrs
import numpy as np

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2")
Shape = tuple[int, ...]
Index = int | slice | EllipsisType | None


class Primitive:
    """An operation on one token's values alone, which can therefore be fused into any kernel."""


@attrs.frozen
class Argument:
    """A leaf of a formula: its n-th input."""

    number: int


@attrs.frozen
class Number(Primitive):
    value: float


@attrs.frozen
class Elementwise(Primitive):
    """An elementwise function. Its inputs have the result's rank; axes of size 1 are broadcast."""

    function: str


@attrs.frozen
class ReshapeTerm(Primitive):
    """A reshape to the shape of its node."""


@attrs.frozen
class TransposeTerm(Primitive):
    """Swaps the last axis with `axis`. In every primitive, axes are negative: -1 is the last."""

    axis: int


@attrs.frozen
class Slice(Primitive):
    axis: int
    start: int


@attrs.frozen
class Concat(Primitive):
    axis: int


@attrs.frozen
class Reduce(Primitive):
    """A reduction along `axis`, which is kept with size 1."""

    function: str
    axis: int


@attrs.frozen
class TopK(Primitive):
    """The indices of the largest values along the last axis, as floats."""


@attrs.frozen
class Gather(Primitive):
    """(values, indices) -> the values at those indices of the last axis."""


VIEWS = (ReshapeTerm, TransposeTerm, Slice)
"""The primitives that only change how their input is indexed."""


@attrs.frozen(eq=False, repr=False)
class Formula:
    """A small float32 tensor of fixed shape: one token's values, or one head's state.

    It has NumPy's `+ - * / @`, comparisons (which give 0 or 1), broadcasting, and indexing by
    numbers, slices, `...` and `None`, as well as the methods below.
    """

    op: object
    inputs: tuple[Formula, ...]
    shape: Shape

    def __repr__(self) -> str:
        return f"Formula{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a Formula has no value yet; choose with condition.where(a, b)")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def exp(self) -> Formula:
        return elementwise("exp", self)

    def log(self) -> Formula:
        return elementwise("log", self)

    def sqrt(self) -> Formula:
        return elementwise("sqrt", self)

    def floor(self) -> Formula:
        return elementwise("floor", self)

    def tanh(self) -> Formula:
        return elementwise("tanh", self)

    def sigmoid(self) -> Formula:
        return 1 / (1 + (-self).exp())

    def softplus(self) -> Formula:
        small = self.minimum(-self).exp()
        # For a tiny `small`, 1 + small loses its digits, so a series replaces the logarithm.
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
        return self.maximum(0) + (small < 0.03).where(series, (1 + small).log())

    def activate(self, name: str) -> Formula:
        """Apply an activation function, named as for `Linear`, such as "silu"."""
        if name not in ACTIVATIONS:
            raise ValueError(f"an activation is one of {', '.join(ACTIVATIONS)}, not {name!r}")
        return elementwise(name, self)

    def maximum(self, other: Operand) -> Formula:
        return elementwise("maximum", self, other)

    def minimum(self, other: Operand) -> Formula:
        return elementwise("minimum", self, other)

    def where(self, then: Operand, otherwise: Operand) -> Formula:
        """`then` where this is not 0, and `otherwise` where it is."""
        return elementwise("where", self, then, otherwise)

    def sum(self, axis: int = -1, keepdims: bool = False) -> Formula:
        return self._reduce("add", axis, keepdims)

    def max(self, axis: int = -1, keepdims: bool = False) -> Formula:
        return self._reduce("maximum", axis, keepdims)

    def mean(self, axis: int = -1, keepdims: bool = False) -> Formula:
        return self.sum(axis, keepdims) / self.shape[axis]

    def softmax(self, axis: int = -1) -> Formula:
        weights = (self - self.max(axis, keepdims=True)).exp()
        return weights / weights.sum(axis, keepdims=True)

    def outer(self, other: Formula) -> Formula:
        """The outer product: [m] and [n] to [m, n]."""
        return self[..., :, None] * other[..., None, :]

    def top_k(self, count: int) -> Formula:
        """The indices of the `count` largest values along the last axis, largest first. Ties go to
        the lower index."""
        if not 0 < count <= self.shape[-1]:
            raise ValueError(f"top_k cannot choose {count} of {self.shape[-1]}")
        return node(TopK(), (self,), (*self.shape[:-1], count))

    def gather(self, indices: Formula) -> Formula:
        """The values at `indices` along the last axis. Indices out of range are clamped."""
        if self.shape[:-1] != indices.shape[:-1]:
            raise ValueError(f"gather needs equal leading axes, but got {self} and {indices}")
        return node(Gather(), (self, indices), indices.shape)

    def reshape(self, *shape: int) -> Formula:
        shape = np.broadcast_to(np.float32(0), self.shape).reshape(shape).shape
        source = self.inputs[0] if isinstance(self.op, ReshapeTerm) else self
        return source if source.shape == shape else node(ReshapeTerm(), (source,), shape)

    def transpose(self, axis: int = -2) -> Formula:
        """Swap `axis` with the last axis."""
        axis, shape = self._axis(axis), list(self.shape)
        shape[axis], shape[-1] = shape[-1], shape[axis]
        return self if axis == -1 else node(TransposeTerm(axis), (self,), tuple(shape))

    @staticmethod
    def concat(parts: Sequence[Formula], axis: int = -1) -> Formula:
        """Join along `axis`. To shift a state: `Formula.concat([state[1:], x[None]], 0)`."""
        axis = parts[0]._axis(axis)
        if len({resized(part.shape, axis, 0) for part in parts}) > 1:
            raise ValueError(f"concat needs the other axes equal, but got {list(parts)}")
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else node(Concat(axis), tuple(parts), shape)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Formula:
        keys = list(key) if isinstance(key, tuple) else [key]
        shape = np.broadcast_to(np.float32(0), self.shape)[tuple(keys)].shape
        keys, result = [each for each in keys if each is not None], self
        gap = keys.index(...) if ... in keys else len(keys)
        for place, each in enumerate(keys):
            axis = place - self.ndim if place < gap else place - len(keys)
            if isinstance(each, int | slice):
                taken = range(self.shape[axis])[each]
                taken = range(taken, taken + 1) if isinstance(taken, int) else taken
                if taken.step != 1 or not taken:
                    raise IndexError(f"a slice of {self} must have a step of 1, and not be empty")
                result = sliced(result, axis, taken.start, taken.stop)
        return result.reshape(*shape)

    def __matmul__(self, other: Formula) -> Formula:
        if self.shape[-1] != other.shape[-min(2, other.ndim)]:
            raise ValueError(f"{self} @ {other}: the inner sizes differ")
        if other.ndim == 1:
            return (self * other).sum(-1)
        return (self[..., None] * (other if self.ndim == 1 else other[..., None, :, :])).sum(-2)

    def __neg__(self) -> Formula:
        return self * -1

    def __add__(self, other: Operand) -> Formula:
        return elementwise("add", self, other)

    def __sub__(self, other: Operand) -> Formula:
        return elementwise("subtract", self, other)

    def __rsub__(self, other: float) -> Formula:
        return elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Formula:
        return elementwise("multiply", self, other)

    def __truediv__(self, other: Operand) -> Formula:
        return elementwise("divide", self, other)

    def __rtruediv__(self, other: float) -> Formula:
        return elementwise("divide", other, self)

    def __lt__(self, other: Operand) -> Formula:
        return elementwise("less", self, other)

    def __le__(self, other: Operand) -> Formula:
        return elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Formula:
        return elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Formula:
        return elementwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def _axis(self, axis: int) -> int:
        return range(-self.ndim, 0)[axis]

    def _reduce(self, function: str, axis: int, keepdims: bool) -> Formula:
        axis, result = self._axis(axis), self
        if self.shape[axis] > 1:
            result = node(Reduce(function, axis), (self,), resized(self.shape, axis, 1))
        others = (size for at, size in enumerate(self.shape, -self.ndim) if at != axis)
        return result if keepdims else result.reshape(*others)


Operand = Formula | float


@functools.cache
def node(op: object, inputs: tuple[Formula, ...], shape: Shape) -> Formula:
    """Make a node. Equal formulas are one object, so they compare by identity and compile once."""
    return Formula(op, inputs, shape)


def argument(number: int, shape: Iterable[int]) -> Formula:
    return node(Argument(number), (), tuple(shape))


def as_formula(value: Operand) -> Formula:
    if isinstance(value, Formula):
        return value
    if not isinstance(value, int | float | np.number):
        raise TypeError(f"a formula takes its own arguments and numbers, not {value!r:.80}")
    return node(Number(float(value)), (), ())


def elementwise(function: str, *operands: Operand) -> Formula:
    inputs = [as_formula(operand) for operand in operands]
    shape = np.broadcast_shapes(*(each.shape for each in inputs))
    return node(Elementwise(function), tuple(with_ndim(each, len(shape)) for each in inputs), shape)


def broadcast(x: Formula, shape: Shape) -> Formula:
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"{x} does not fit the shape {list(shape)}")
    x = with_ndim(x, len(shape))
    return x if x.shape == shape else node(Elementwise("copy"), (x,), shape)


def with_ndim(x: Formula, ndim: int) -> Formula:
    return x.reshape(*[1] * (ndim - x.ndim), *x.shape)


def sliced(x: Formula, axis: int, start: int, stop: int) -> Formula:
    shape = resized(x.shape, axis, stop - start)
    return x if shape == x.shape else node(Slice(axis, start), (x,), shape)


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def in_order(
    roots: Iterable[Formula], is_leaf: Callable[[Formula], bool] = lambda _: False
) -> list[Formula]:
    """The roots and all their inputs, in topological order. The search stops at `is_leaf`."""
    seen: dict[Formula, None] = {}

    def visit(each: Formula) -> None:
        if each not in seen:
            for source in () if is_leaf(each) else each.inputs:
                visit(source)
            seen[each] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(roots: Sequence[Formula], leaves: Mapping[Formula, Formula]) -> list[Formula]:
    """Rebuild `roots` with each key of `leaves` replaced by its value, which has the same shape."""
    made = dict(leaves)
    for each in in_order(roots, leaves.__contains__):
        if each not in made:
            made[each] = node(each.op, tuple(made[x] for x in each.inputs), each.shape)
    return [made[root] for root in roots]
