"""Compiles formulas to vectorized loops.

As in NumPy, slices, reshapes and broadcasts only change strides. Elementwise steps are deferred
until their result is stored or reduced, so a chain of them is one loop with no temporaries.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import attrs
import numpy as np
from tvm import tirx

from modelbay.compiler.columns import OwnColumns
from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, select, when
from modelbay.compiler.kernels.cpu.functions import FUNCTIONS
from modelbay.compiler.kernels.cpu.ir import (
    CpuRegister,
    aligned_stack,
    fma,
    fold_lanes,
    heap,
    index,
    load,
    loop,
    splat,
    store,
)
from modelbay.layers.formula import (
    Argument,
    Concat,
    Elementwise,
    Formula,
    Gather,
    Number,
    Reduce,
    ReshapeTerm,
    Shape,
    Slice,
    TopK,
    TransposeTerm,
    in_order,
    resized,
)

LANES = 32
"""Values in a vector. LLVM spreads them over several registers, whose work then overlaps."""
_CHEAP = ("add", "subtract", "multiply", "copy")
_LARGEST_ON_STACK = 1 << 15

Place = Sequence[Value]
"""An index for each axis."""


@attrs.frozen(eq=False)
class View:
    """A strided view of a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: Value
    shape: Shape
    strides: Shape

    @classmethod
    def dense(cls, buffer: Buffer, offset: Value, shape: Sequence[int]) -> Self:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(buffer, offset, tuple(shape), strides)

    @classmethod
    def temporary(cls, shape: Sequence[int]) -> Self:
        size = math.prod(shape)
        return cls.dense(aligned_stack(size) if size <= _LARGEST_ON_STACK else heap(size), 0, shape)

    def at(self, place: Place) -> Value:
        steps = zip(place, self.strides, strict=True)
        return sum((each * stride for each, stride in steps if stride), self.offset)

    def entry(self, number: Value) -> "View":
        """Index the first axis, like `view[number]`."""
        offset = let(index(self.offset + number * self.strides[0]))
        return View(self.buffer, offset, self.shape[1:], self.strides[1:])

    def sliced(self, axis: int, start: Value, size: int) -> "View":
        offset, shape = self.offset + start * self.strides[axis], resized(self.shape, axis, size)
        return View(self.buffer, offset, shape, self.strides)

    def transposed(self, axis: int) -> "View":
        shape, strides = (
            resized(resized(each, axis, each[-1]), -1, each[axis])
            for each in (self.shape, self.strides)
        )
        return View(self.buffer, self.offset, shape, strides)

    def broadcast(self, shape: Shape) -> "View":
        strides = tuple(a * (size > 1) for a, size in zip(self.strides, self.shape, strict=True))
        return View(self.buffer, self.offset, shape, strides)

    def reshaped(self, shape: Shape) -> "View":
        """Raises `ValueError` if the reshape would need a copy."""
        # NumPy works out the strides. This array is never read.
        like = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        return View(self.buffer, self.offset, shape, like.reshape(shape, copy=False).strides)


@attrs.frozen(eq=False)
class _Pending:
    """A deferred elementwise step. All the views under it have the shape of its result."""

    function: str
    operands: tuple["Lazy", ...]


Lazy = View | _Pending | float
"""A formula's value: in memory, deferred, or a constant."""


class CpuEvaluator:
    """Emits code for the formulas `roots`: each step once, where its value is first needed."""

    def __init__(
        self, roots: Sequence[Formula], arguments: Mapping[int, View], first_column: Value = 0
    ) -> None:
        self._arguments, self._first_column = arguments, first_column
        self._uses = collections.Counter(x for each in in_order(roots) for x in each.inputs)
        self._uses.update(roots)
        self._values: dict[Formula, Lazy] = {}

    def value(self, x: Formula) -> Lazy:
        if x not in self._values:
            value = self._make(x)
            again = self._uses[x] > 1 and _cost(value) > 2
            self._values[x] = _materialize(value, x.shape) if again else value
        return self._values[x]

    def view(self, x: Formula) -> View:
        if not isinstance(value := self.value(x), View):
            value = self._values[x] = _materialize(value, x.shape)
        return value

    def store(self, x: Formula, into: View) -> None:
        """Write `x` to `into`, which must not overlap anything that `x` reads."""
        if x not in self._values and self._uses[x] <= 1:
            if isinstance(x.op, Concat):
                return self._concat(x, x.op.axis, into)
            if isinstance(x.op, ReshapeTerm):
                with contextlib.suppress(ValueError):
                    into = into.reshaped(x.inputs[0].shape)
                    return self.store(x.inputs[0], into)
        return copy(self.value(x), into)

    def update(self, x: Formula, state: View) -> bool:
        """Overwrite `state` with `x` in place, and return whether that was possible.

        It is possible if each element of `x` reads only the element of `state` that it replaces.
        """
        value = self.value(x)
        for view in _views(value):
            steps = zip(view.strides, state.strides, state.shape, strict=True)
            same = view.offset is state.offset and all(a == b or size == 1 for a, b, size in steps)
            if view.buffer is state.buffer and not same:
                return False
        copy(value, state)
        self._values[x] = state
        return True

    def _make(self, x: Formula) -> Lazy:
        match x.op:
            case Argument(number):
                return self._arguments[number].reshaped(x.shape)
            case Number(value):
                return value
            case Elementwise(function):
                operands = tuple(self._operand(each, x.shape) for each in x.inputs)
                return operands[0] if function == "copy" else _Pending(function, operands)
            case ReshapeTerm():
                return reshaped(self.value(x.inputs[0]), x.inputs[0].shape, x.shape)
            case TransposeTerm(axis):
                return _map(self.value(x.inputs[0]), lambda view: view.transposed(axis))
            case Slice(axis) | OwnColumns(axis):
                start = x.op.start if isinstance(x.op, Slice) else self._first_column
                return _map(self.value(x.inputs[0]), lambda v: v.sliced(axis, start, x.shape[axis]))
        result = View.temporary(x.shape)
        match x.op:
            case Concat(axis):
                self._concat(x, axis, result)
            case Reduce(function, axis):
                _reduce(function, self.value(x.inputs[0]), x.inputs[0].shape, axis, result)
            case TopK():
                _top_k(self.view(x.inputs[0]), result)
            case Gather():
                _gather(self.value(x.inputs[0]), x.inputs[0].shape, self.value(x.inputs[1]), result)
        return result

    def _operand(self, x: Formula, shape: Shape) -> Lazy:
        value = self.value(x)
        if x.shape != shape and isinstance(value, _Pending):
            value = self.view(x)
        return _map(value, lambda view: view.broadcast(shape))

    def _concat(self, x: Formula, axis: int, into: View) -> None:
        start = 0
        for part in x.inputs:
            self.store(part, into.sliced(axis, start, part.shape[axis]))
            start += part.shape[axis]


def reshaped(value: Lazy, old: Shape, new: Shape) -> Lazy:
    try:
        return _map(value, lambda view: view.reshaped(new))
    except ValueError:
        return _materialize(value, old).reshaped(new)


def read(value: Lazy, place: Place, axis: int = -1, lanes: int = 1) -> Value:
    """Evaluate `lanes` consecutive values along `axis`, starting at `place`."""
    if isinstance(value, float):
        return splat(value, lanes)
    if isinstance(value, View):
        if lanes > 1 and value.strides[axis]:
            return load(value.buffer, value.at(place), lanes, value.strides[axis])
        return splat(load(value.buffer, value.at(place)), lanes)
    if value.function == "add":
        return _add(
            value.operands[0], read(value.operands[1], place, axis, lanes), place, axis, lanes
        )
    operands = (let(read(each, place, axis, lanes)) for each in value.operands)
    return FUNCTIONS[value.function](*operands)


def copy(value: Lazy, into: View, convert: Callable[[Value], Value] = lambda x: x) -> None:
    def emit(place: Place, axis: int, lanes: int) -> None:
        values = convert(let(read(value, place, axis, lanes)))
        store(into.buffer, into.at(place), values, into.strides[axis] if lanes > 1 else 1)

    _for_vectors(into.shape, emit)


def _add(value: Lazy, total: Value, place: Place, axis: int, lanes: int) -> Value:
    if isinstance(value, _Pending) and value.function == "multiply":
        a, b = (let(read(each, place, axis, lanes)) for each in value.operands)
        return fma(a, b, total)
    return read(value, place, axis, lanes) + total


def _materialize(value: Lazy, shape: Shape) -> View:
    copy(value, result := View.temporary(shape))
    return result


def _map(value: Lazy, change: Callable[[View], View]) -> Lazy:
    if isinstance(value, _Pending):
        return _Pending(value.function, tuple(_map(each, change) for each in value.operands))
    return change(value) if isinstance(value, View) else value


def _views(value: Lazy) -> list[View]:
    if isinstance(value, _Pending):
        return [view for each in value.operands for view in _views(each)]
    return [value] if isinstance(value, View) else []


def _cost(value: Lazy) -> int:
    """A rough cost per element, to decide whether a value used twice is stored or recomputed."""
    if not isinstance(value, _Pending):
        return 0
    return (1 if value.function in _CHEAP else 10) + sum(map(_cost, value.operands))


@contextlib.contextmanager
def _loop_nest(shape: Shape) -> Iterator[list[Value]]:
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(loop(size)) if size > 1 else 0 for size in shape]


def _vector_axis(shape: Shape) -> int | None:
    return next((axis for axis in range(-1, -len(shape) - 1, -1) if shape[axis] > 1), None)


def _with_index(place: Place, axis: int, to: Value) -> list[Value]:
    moved = list(place)
    moved[axis] = to
    return moved


def _for_vectors(shape: Shape, emit: Callable[[Place, int, int], None]) -> None:
    """Loop over a shape in vectors along its `_vector_axis`, calling `emit(place, axis, lanes)`."""
    if (axis := _vector_axis(shape)) is None:
        return emit([0] * len(shape), -1, 1)
    whole, rest = divmod(shape[axis], LANES)
    with _loop_nest(resized(shape, axis, 1)) as place:
        if whole:
            with _loop_nest((whole,)) as (number,):
                emit(_with_index(place, axis, number * LANES), axis, LANES)
        if rest:
            emit(_with_index(place, axis, whole * LANES), axis, rest)
    return None


def _reduce(function: str, value: Lazy, shape: Shape, axis: int, into: View) -> None:
    def fold(place: Place, along: int, lanes: int, steps: range, total: Value = None) -> Value:
        """Reduce the entries `steps` of the axis, in order."""
        if total is None:
            total, steps = read(value, _with_index(place, axis, steps[0]), along, lanes), steps[1:]
        result = CpuRegister(let(total))
        if steps:
            with loop(len(steps)) as step:
                at = _with_index(place, axis, step * steps.step + steps.start)
                if function == "add":
                    result.set(_add(value, result.get(), at, along, lanes))
                else:
                    result.set(maximum(result.get(), read(value, at, along, lanes)))
        return let(result.get())

    def across(place: Place, along: int, lanes: int) -> None:
        total = fold(place, along, lanes, range(shape[axis]))
        store(into.buffer, into.at(place), total, into.strides[along] if lanes > 1 else 1)

    if axis != _vector_axis(shape):
        return _for_vectors(into.shape, across)
    lanes = min(LANES, 1 << shape[axis].bit_length() - 1)
    end = shape[axis] // lanes * lanes
    with _loop_nest(into.shape) as place:
        total = fold_lanes(fold(place, axis, lanes, range(0, end, lanes)), FUNCTIONS[function])
        store(into.buffer, into.at(place), fold(place, axis, 1, range(end, shape[axis]), total))
    return None


def _top_k(values: View, into: View) -> None:
    """Write the indices of the largest values. No index repeats, even if there are NaNs."""
    count = values.shape[-1]
    taken = View.temporary((count,))
    with _loop_nest(resized(into.shape, -1, 1)) as place:
        copy(0.0, taken)
        with loop(into.shape[-1]) as rank:
            best, top = CpuRegister(index(-1)), CpuRegister(splat(0.0, 1))
            with loop(count) as number:
                value = let(read(values, _with_index(place, -1, number)))
                better = tirx.any(best.get() < 0, value > top.get())
                with when(better), when(load(taken.buffer, number) == 0.0):
                    best.set(number)
                    top.set(value)
            store(taken.buffer, best.get(), splat(1.0, 1))
            store(into.buffer, into.at(_with_index(place, -1, rank)), best.get().astype("float32"))


def _gather(values: Lazy, shape: Shape, indices: Lazy, into: View) -> None:
    with _loop_nest(into.shape) as place:
        at = as_index(read(indices, place), shape[-1])
        store(into.buffer, into.at(place), read(values, _with_index(place, -1, at)))


def as_index(value: Value, count: int) -> Value:
    """Convert a float to an index below `count`. Any value, even NaN, gives a valid one."""
    inside = let(value)
    inside = select(inside > 0.0, minimum(inside, float(count - 1)), splat(0.0, 1))
    return let(index(inside))
