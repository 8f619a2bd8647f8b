"""Compiles formulas to GPU code in which a thread computes one element at a time.

Only reductions and top-k are stored, because many elements read them. For a row's formula a block's
threads compute those together; in a scan one thread does it alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from modelbay.compiler.columns import OwnColumns
from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, minimum, select, when
from modelbay.compiler.kernels.gpu.functions import FUNCTIONS, finite, select_float, sort_key
from modelbay.compiler.kernels.gpu.ir import (
    GpuRegister,
    Reducer,
    barrier,
    both,
    either,
    integer,
    local,
    loop,
    real,
    shared,
    store,
    strided_loop,
    unravel,
)
from modelbay.errors import ModelbayError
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
)
from modelbay.target import Gpu

Reader = Callable[[Value], Value]
"""Maps a flat index to the element of a tensor."""
_Loop = Callable[[int], AbstractContextManager[Value]]
_FEW_SUMS = 4


def stored_steps(roots: Sequence[Formula]) -> list[Formula]:
    """The reductions and top-k steps under `roots`, which must run before any element is read."""
    return [x for x in in_order(roots) if isinstance(x.op, Reduce | TopK)]


class GpuEvaluator:
    def __init__(self, arguments: Mapping[int, Reader], first_column: Value = 0) -> None:
        self._arguments, self._first_column = arguments, first_column
        self._stored: dict[Formula, Buffer] = {}

    def at(self, x: Formula, number: Value) -> Value:
        """The element of `x` at a flat index. Its `stored_steps` must have run."""
        known: dict[tuple[Formula, int], tuple[Value, Value]] = {}

        def value(x: Formula, number: Value) -> Value:
            if (key := (x, id(number))) not in known:  # Keeping `number` keeps its id unique.
                known[key] = let(self._make(x, number, value)), number
            return known[key][0]

        return value(x, let(integer(number)))

    def run_alone(self, roots: Sequence[Formula], kept: Sequence[Formula] = ()) -> None:
        """Run the stored steps of `roots` in this thread, and store `kept` too."""
        for x in in_order(roots):
            if isinstance(x.op, Reduce | TopK) or x in kept:
                self._fill(x, local(x.size), loop, lambda size: local(size, "int32"), lambda: None)

    def run_in_block(self, gpu: Gpu, roots: Sequence[Formula], thread: Value, threads: int) -> None:
        """Run the stored steps of `roots` with all of a block's threads."""
        steps = stored_steps(roots)
        floats = sum(x.size + x.inputs[0].size * isinstance(x.op, TopK) for x in steps)
        if 4 * (floats + 2 * threads) > gpu.shared_bytes:
            raise ModelbayError(
                f"The sums within one token's row take {floats} values, more than the shared "
                f"memory of {gpu.name} holds. Use --device cpu."
            )
        reducer = Reducer(thread, threads, in_warps=gpu.kind == "cuda")
        for x in steps:
            result = shared(x.size)
            if isinstance(x.op, Reduce) and x.size <= _FEW_SUMS:
                self._sum_together(x, x.op, result, reducer, thread, threads)
            else:
                share = lambda count: strided_loop(count, thread, threads)  # noqa: E731
                self._fill(x, result, share, lambda size: shared(size, "int32"), barrier)
            barrier()

    def _sum_together(
        self, x: Formula, op: Reduce, into: Buffer, reducer: Reducer, thread: Value, threads: int
    ) -> None:
        combine, count = FUNCTIONS[op.function], x.inputs[0].shape[op.axis]
        for number in range(x.size):
            total = GpuRegister(real(0 if op.function == "add" else -3.4e38))
            with strided_loop(count, thread, threads) as step:
                total.set(combine(total.get(), self._term(x, op.axis, integer(number), step)))
            combined = reducer(total.get(), combine)
            with when(thread == 0):
                store(into, number, combined)
        self._stored[x] = into

    def _fill(
        self,
        x: Formula,
        into: Buffer,
        each: _Loop,
        allocate: Callable[[int], Buffer],
        wait: Callable[[], None],
    ) -> None:
        """Compute all of `x` into a buffer. The callables adapt it to one thread or to a block."""
        if isinstance(x.op, TopK):
            source, orders = x.inputs[0], allocate(x.inputs[0].size)
            with each(source.size) as number:
                store(orders, number, sort_key(self.at(source, number)))
            wait()
            with each(source.size) as number:
                _place_by_rank(orders, number, source.shape[-1], into, x.shape[-1])
        elif isinstance(x.op, Reduce):
            with each(x.size) as number:
                total = GpuRegister(self._term(x, x.op.axis, number, 0))
                with loop(x.inputs[0].shape[x.op.axis] - 1) as step:
                    term = self._term(x, x.op.axis, number, step + 1)
                    total.set(FUNCTIONS[x.op.function](total.get(), term))
                store(into, number, total.get())
        else:
            with each(x.size) as number:
                store(into, number, self.at(x, number))
        self._stored[x] = into

    def _term(self, x: Formula, axis: int, number: Value, step: Value) -> Value:
        outer, _, inner = split_index(number, x.shape, axis)
        return self.at(x.inputs[0], join_index(outer, step, inner, x.inputs[0].shape, axis))

    def _make(self, x: Formula, number: Value, value: Callable[[Formula, Value], Value]) -> Value:
        if x in self._stored:
            return self._stored[x][number]
        match x.op:
            case Argument(which):
                return self._arguments[which](number)
            case Number(constant):
                return finite(constant)
            case ReshapeTerm():
                return value(x.inputs[0], number)
            case Elementwise(function):
                operands = [
                    value(each, _broadcast(number, x.shape, each.shape)) for each in x.inputs
                ]
                return operands[0] if function == "copy" else FUNCTIONS[function](*operands)
            case TransposeTerm(axis):
                place = unravel(number, x.shape)
                place[axis], place[-1] = place[-1], place[axis]
                return value(x.inputs[0], _ravel(place, x.inputs[0].shape))
            case Slice(axis) | OwnColumns(axis):
                outer, own, inner = split_index(number, x.shape, axis)
                own += x.op.start if isinstance(x.op, Slice) else self._first_column
                return value(x.inputs[0], join_index(outer, own, inner, x.inputs[0].shape, axis))
            case Concat(axis):
                (outer, own, inner), start, result = split_index(number, x.shape, axis), 0, None
                for part in x.inputs:
                    inside = minimum(maximum(own - start, 0), part.shape[axis] - 1)
                    each = value(part, join_index(outer, inside, inner, part.shape, axis))
                    result = each if result is None else select_float(own < start, result, each)
                    start += part.shape[axis]
                return result
        assert isinstance(x.op, Gather)
        count = x.inputs[0].shape[-1]
        chosen = as_index(value(x.inputs[1], number), count)
        return value(x.inputs[0], let(number // x.shape[-1] * count + chosen))


def as_index(value: Value, count: int) -> Value:
    """Convert a float to an index below `count`. Any value gives a valid one."""
    return let(minimum(maximum(integer(value), 0), count - 1))


def _place_by_rank(orders: Buffer, number: Value, count: int, into: Buffer, chosen: int) -> None:
    """Top-k without sorting: count the elements ahead of this one, and store its index there."""
    own, first, rank = let(orders[number]), let(number // count * count), GpuRegister(integer(0))
    with loop(count) as step:
        other = let(first + step)
        ahead = either(orders[other] > own, both(orders[other] == own, other < number))
        rank.add(select(ahead, integer(1), integer(0)))
    with when(rank.get() < chosen):
        store(into, number // count * chosen + rank.get(), real(number - first))


def split_index(number: Value, shape: Shape, axis: int) -> list[Value]:
    """Split a flat index into three indices: before `axis`, along it, and after it."""
    inner = math.prod(shape[axis:][1:])
    return [
        let(number // (inner * shape[axis])),
        let(number // inner % shape[axis]),
        let(number % inner),
    ]


def join_index(outer: Value, own: Value, inner: Value, shape: Shape, axis: int) -> Value:
    """The inverse of `split_index`."""
    return let((outer * shape[axis] + own) * math.prod(shape[axis:][1:]) + inner)


def _ravel(place: Sequence[Value], shape: Shape) -> Value:
    number = integer(0)
    for each, size in zip(place, shape, strict=True):
        number = number * size + each if size > 1 else number
    return let(number)


def _broadcast(number: Value, shape: Shape, source: Shape) -> Value:
    if math.prod(source) == 1:
        return _ZERO
    return number if shape == source else _ravel(unravel(number, shape), source)


_ZERO = integer(0)
