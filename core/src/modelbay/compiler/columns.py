"""Finds an axis along which a scan's columns are independent, so threads or shards can split it."""

import functools
import math
from collections.abc import Callable

import attrs

from modelbay.layers.formula import (
    Argument,
    Concat,
    Elementwise,
    Formula,
    Primitive,
    Reduce,
    ReshapeTerm,
    Slice,
    TransposeTerm,
    node,
    resized,
)
from modelbay.layers.operations import Recur


@attrs.frozen
class OwnColumns(Primitive):
    """A slice of an input that starts at the running task's first column."""

    axis: int


class _Mixed(Exception):  # noqa: N818
    """Raised when the columns turn out to depend on each other."""


@attrs.frozen
class Columns:
    """A scan's independent axis: the same `axis` of every state, and `output_axis` of the
    output."""

    recur: Recur
    axis: int
    output_axis: int

    @property
    def count(self) -> int:
        return self.recur.output.shape[self.output_axis]

    def for_tasks(self, width: int) -> Recur:
        """The scan of one task's `width` columns. It slices whole inputs with `OwnColumns`."""

        def stop(x: Formula, axis: int | None) -> Formula | None:
            if _reads_state(x, len(self.recur.updates)):
                return None
            return (
                x if axis is None else node(OwnColumns(axis), (x,), resized(x.shape, axis, width))
            )

        return self._narrowed(width, stop)

    def for_shard(self, width: int) -> tuple[Recur, list[int | None]] | None:
        """The scan of a shard's `width` columns, and the axis along which each input is split."""
        first, axes = len(self.recur.updates), dict[int, int | None]()

        def stop(x: Formula, axis: int | None) -> Formula | None:
            if not isinstance(x.op, Argument) or x.op.number < first:
                return None
            if axes.setdefault(x.op.number - first, axis) != axis:
                raise _Mixed
            return x if axis is None else node(x.op, (), resized(x.shape, axis, width))

        try:
            recur = self._narrowed(width, stop)
        except _Mixed:
            return None
        return recur, [axes.get(number) for number in range(len(recur.per_token))]

    def _narrowed(self, width: int, stop: Callable[[Formula, int | None], Formula | None]) -> Recur:
        @functools.cache
        def narrow(x: Formula, axis: int | None) -> Formula:
            if (leaf := stop(x, axis)) is not None:
                return leaf
            if isinstance(x.op, Argument) and axis != self.axis:
                raise _Mixed
            axes = [None] * len(x.inputs) if axis is None else input_axes(x, axis)
            if axes is None:
                raise _Mixed
            shape = x.shape if axis is None else resized(x.shape, axis, width)
            return node(x.op, tuple(map(narrow, x.inputs, axes)), shape)

        updates = tuple(narrow(update, self.axis) for update in self.recur.updates)
        output = narrow(self.recur.output, self.output_axis)
        return attrs.evolve(self.recur, updates=updates, output=output)


@functools.cache
def find_columns(recur: Recur) -> Columns | None:
    """The independent axis, if any. The last is preferred, since SIMD vectors lie along it."""
    for axis in range(-1, -min(update.ndim for update in recur.updates) - 1, -1):
        count, *others = {update.shape[axis] for update in recur.updates}
        for output_axis in range(-1, -recur.output.ndim - 1, -1):
            if count > 1 and not others and recur.output.shape[output_axis] == count:
                columns = Columns(recur, axis, output_axis)
                try:
                    columns.for_tasks(1)
                except _Mixed:
                    continue
                return columns
    return None


def input_axes(x: Formula, axis: int) -> list[int | None] | None:
    """Map `axis` of `x` to its inputs, or return `None` if the operation mixes along that axis.

    For each input, the result has the axis whose n-th entries alone produce the n-th entries of
    `x`, or `None` if the whole input is needed.
    """
    match x.op:
        case Elementwise():
            return [axis if each.shape[axis] > 1 else None for each in x.inputs]
        case TransposeTerm(other):
            return [{-1: other, other: -1}.get(axis, axis)]
        case ReshapeTerm():
            shape, after = x.inputs[0].shape, math.prod(x.shape[axis:][1:])
            places = (at for at in range(-len(shape), 0) if math.prod(shape[at:][1:]) == after)
            found = next((at for at in places if shape[at] == x.shape[axis]), None)
            return None if found is None else [found]
        case Slice(along) | Concat(along) | Reduce(_, along):
            return None if axis == along else [axis] * len(x.inputs)
    return None if axis == -1 and x.inputs else [axis] * len(x.inputs)


@functools.cache
def _reads_state(x: Formula, states: int) -> bool:
    if isinstance(x.op, Argument):
        return x.op.number < states
    return any(_reads_state(each, states) for each in x.inputs)
