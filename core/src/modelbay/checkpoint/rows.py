"""Slices and concatenates tensors by rows, without dequantizing them wherever possible."""

import itertools
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from modelbay.checkpoint.tensors import Coding, MixedCoding, StoredTensor
from modelbay.quantization.formats import INT4, INT4_ZEROS, Quantized

Run = tuple[StoredTensor, int, int]
"""A tensor, a first row, and a number of rows."""


def from_runs(like: StoredTensor, runs: Sequence[Run]) -> StoredTensor:
    """Concatenate runs of rows into a tensor with the name and dtype of `like`.

    Runs in different formats get a `MixedCoding`, unless any of them has permuted columns.
    """
    runs = [leaf for run in runs for leaf in _unmixed(*run)]
    tensor = _concatenated(like, runs)
    codings = [source.coding for source, _, _ in runs if source.coding]
    if tensor.coding or not codings or any(coding.order is not None for coding in codings):
        return tensor
    ranges = [list(alike) for _, alike in itertools.groupby(runs, lambda run: form_of(run[0]))]
    shapes = [(form_of(each[0][0]), sum(count for _, _, count in each)) for each in ranges]
    period = next(n for n in itertools.count(1) if shapes == shapes[:n] * (len(shapes) // n))
    parts = [
        _concatenated(ranges[n][0][0], [run for each in ranges[n::period] for run in each])
        for n in range(period)
    ]
    sizes = tuple(size for _, size in shapes[:period])
    return attrs.evolve(tensor, coding=MixedCoding(sizes, tuple(parts)))


def split_rows(tensor: StoredTensor, sizes: Sequence[int]) -> list[StoredTensor]:
    """Split a tensor into the parts that a `MixedCoding` with these `sizes` would have."""
    repeats, starts = range(0, tensor.shape[0], sum(sizes)), itertools.accumulate(sizes, initial=0)
    return [
        from_runs(tensor, [(tensor, repeat + start, size) for repeat in repeats])
        for start, size in zip(starts, sizes, strict=False)
    ]


def joined_rows(name: str, sizes: Sequence[int], parts: Sequence[StoredTensor]) -> StoredTensor:
    """The reverse of `split_rows`."""
    repeats, pairs = range(parts[0].shape[0] // sizes[0]), list(zip(parts, sizes, strict=True))
    whole = _concatenated(
        parts[0], [(part, n * size, size) for n in repeats for part, size in pairs]
    )
    coding = MixedCoding(tuple(sizes), tuple(parts))
    return attrs.evolve(whole, name=name, dtype="F32", coding=coding)


def form_of(tensor: StoredTensor) -> object:
    """A value that is equal for tensors whose rows are stored in the same formats."""
    if isinstance(coding := tensor.coding, MixedCoding):
        return coding.sizes, [form_of(part) for part in coding.parts]
    return (coding.format, coding.group) if coding else tensor.dtype


def _unmixed(tensor: StoredTensor, first: int, count: int) -> Iterator[Run]:
    """Break a run of a mixed-format tensor into runs of its single-format parts."""
    if not isinstance(coding := tensor.coding, MixedCoding):
        yield tensor, first, count
        return
    period, stop = sum(coding.sizes), first + count
    for repeat in range(first // period, -(-stop // period)):
        at = repeat * period
        for part, size in zip(coding.parts, coding.sizes, strict=True):
            if (start := max(first, at)) < (end := min(stop, at + size)):
                yield part, repeat * size + start - at, end - start
            at += size


def _concatenated(like: StoredTensor, runs: Sequence[Run]) -> StoredTensor:
    """Concatenate runs. The result stays quantized only if one coding fits all of them."""
    *starts, total = itertools.accumulate((count for _, _, count in runs), initial=0)

    def within(start: int, stop: int) -> list[Run]:
        return [
            (source, first + max(start - at, 0), first + min(stop - at, count))
            for at, (source, first, count) in zip(starts, runs, strict=True)
            if at < stop and start < at + count
        ]

    def read(start: int, stop: int) -> np.ndarray:
        pieces = [source.read(*rows) for source, *rows in within(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def read_codes(start: int, stop: int) -> Quantized:
        assert shared is not None
        pieces = [s.read_in(shared.format, *rows) for s, *rows in within(start, stop)]
        return Quantized.joined([*map(_with_zeros, pieces)] if shared.format.zeros else pieces)

    shared = _shared_coding([source.coding for source, _, _ in runs])
    coding = shared and attrs.evolve(shared, read=read_codes)
    return attrs.evolve(like, shape=(total, *like.shape[1:]), read=read, coding=coding, raw=None)


def _shared_coding(codings: Sequence[Coding | MixedCoding | None]) -> Coding | None:
    """The coding that fits all, if any. INT4 fits INT4_ZEROS, with zero points of 0."""
    known = [coding for coding in codings if isinstance(coding, Coding)]
    if len(known) < len(codings) or not known:
        return None
    widest = max(known, key=lambda coding: coding.format == INT4_ZEROS)
    formats = {widest.format, INT4 if widest.format == INT4_ZEROS else None}
    kinds = {(c.group, None if c.order is None else c.order.tobytes()) for c in set(known)}
    return widest if len(kinds) == 1 and all(c.format in formats for c in known) else None


def _with_zeros(rows: Quantized) -> Quantized:
    if rows.zeros is not None or rows.scales is None:
        return rows
    return attrs.evolve(rows, format=INT4_ZEROS, zeros=np.zeros(rows.scales.shape, np.int8))
