"""Boxes, the parts of a tensor that a shard computes, and how they propagate through primitives."""

import functools
import re

import numpy as np

from modelbay.layers.formula import (
    Concat,
    Elementwise,
    Formula,
    Gather,
    Reduce,
    ReshapeTerm,
    Shape,
    Slice,
    TopK,
    TransposeTerm,
    resized,
    sliced,
)

Box = tuple[int, ...]
"""A part of a tensor: for each axis, a bit mask of the selected indices."""


def between(start: int, stop: int) -> int:
    """The bit mask of `range(start, stop)`."""
    return (1 << stop) - (1 << start)


def whole(shape: Shape) -> Box:
    return tuple(between(0, size) for size in shape)


def union(a: Box, b: Box) -> Box:
    return tuple(x | y for x, y in zip(a, b, strict=True))


def sizes(box: Box) -> Shape:
    return tuple(entries.bit_count() for entries in box)


def runs(entries: int) -> list[tuple[int, int]]:
    """The (start, stop) of each run of set bits."""
    return [found.span() for found in re.finditer("1+", f"{entries:b}"[::-1])]


def selected(x: Formula, held: Box, wanted: Box) -> Formula:
    """Extract the box `wanted` of a tensor from `x`, which holds its box `held`."""
    for axis, (has, wants) in enumerate(zip(held, wanted, strict=True), -x.ndim):
        if has != wants:
            before = [((has & between(0, a)).bit_count(), b - a) for a, b in runs(wants)]
            x = Formula.concat([sliced(x, axis, at, at + size) for at, size in before], axis)
    return x


def primitive_inputs(x: Formula, wanted: Box) -> tuple[Box, list[Box]]:
    """The smallest box around `wanted` that a primitive can compute, and the boxes it reads."""
    shapes = [each.shape for each in x.inputs]
    match x.op:
        case Elementwise():
            return wanted, [
                tuple(each if size > 1 else 1 for each, size in zip(wanted, shape, strict=True))
                for shape in shapes
            ]
        case ReshapeTerm():
            while (
                around := _reshaped(_reshaped(wanted, x.shape, shapes[0]), shapes[0], x.shape)
            ) != wanted:
                wanted = around
            return wanted, [_reshaped(wanted, x.shape, shapes[0])]
        case TransposeTerm(axis):
            return wanted, [resized(resized(wanted, axis, wanted[-1]), -1, wanted[axis])]
        case Slice(axis, start):
            return wanted, [resized(wanted, axis, wanted[axis] << start)]
        case Concat(axis):
            boxes, entries = [], wanted[axis]
            for shape in shapes:
                boxes.append(resized(wanted, axis, entries & between(0, shape[axis])))
                entries >>= shape[axis]
            return wanted, boxes
        case Reduce(_, axis):
            return wanted, [resized(wanted, axis, between(0, shapes[0][axis]))]
        case TopK() | Gather():
            made = resized(wanted, -1, between(0, x.shape[-1]))
            return made, [resized(wanted, -1, between(0, shape[-1])) for shape in shapes]
    return wanted, []


@functools.cache
def _reshaped(box: Box, old: Shape, new: Shape) -> Box:
    """The smallest box in the shape `new` that covers the elements of `box` in the shape `old`."""
    if box == whole(old):
        return whole(new)
    mask = np.zeros(old, bool)
    mask[np.ix_(*(np.r_[tuple(slice(*run) for run in runs(entries))] for entries in box))] = True
    mask, axes = mask.reshape(new), range(len(new))
    used = (mask.any(tuple(other for other in axes if other != axis)) for axis in axes)
    return tuple(
        int.from_bytes(np.packbits(x, bitorder="little").tobytes(), "little") for x in used
    )
