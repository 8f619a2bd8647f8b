"""Permutes a tensor's rows or columns without dequantizing it."""

import attrs
import numpy as np

from modelbay.checkpoint.tensors import Coding, StoredTensor
from modelbay.quantization.formats import Quantized


def with_rows(tensor: StoredTensor, order: np.ndarray) -> StoredTensor:
    """The tensor whose row n is `tensor`'s row `order[n]`."""
    coding = tensor.coding if isinstance(tensor.coding, Coding) else None

    def span(start: int, stop: int) -> tuple[int, int, np.ndarray]:
        wanted = order[start:stop]
        return int(wanted.min()), int(wanted.max()) + 1, wanted - wanted.min()

    def read(start: int, stop: int) -> np.ndarray:
        first, end, chosen = span(start, stop)
        return tensor.read(first, end)[chosen]

    def read_codes(start: int, stop: int) -> Quantized:
        assert coding is not None
        first, end, chosen = span(start, stop)
        return coding.read(first, end).rows(chosen)

    reordered = coding and attrs.evolve(coding, read=read_codes)
    return attrs.evolve(tensor, read=read, coding=reordered, raw=None)


def with_columns(tensor: StoredTensor, order: np.ndarray) -> StoredTensor:
    """The tensor whose column n is `tensor`'s column `order[n]`.

    If whole quantization blocks move, the codes move with their scales. Otherwise the codes stay,
    and the kernel gathers its input in their order.
    """
    coding = tensor.coding if isinstance(tensor.coding, Coding) else None

    def read_codes(start: int, stop: int) -> Quantized:
        assert coding is not None
        rows = coding.read(start, stop)
        moved = {
            name: array[:, order[:: (size := len(order) // array.shape[1])] // size]
            for name, array in rows.arrays().items()
            if array.ndim == 2
        }
        return attrs.evolve(rows, **moved)  # type: ignore[arg-type]

    if coding is None:
        reordered = None
    elif coding.order is None and _keeps_runs(order, coding.format.block or coding.group):
        reordered = attrs.evolve(coding, read=read_codes)
    else:
        places = np.argsort(order)
        stored = places if coding.order is None else places[coding.order]
        reordered = attrs.evolve(coding, order=stored)
    return attrs.evolve(
        tensor, read=lambda *rows: tensor.read(*rows)[:, order], coding=reordered, raw=None
    )


def _keeps_runs(order: np.ndarray, size: int) -> bool:
    """Whether `order` moves only whole, aligned runs of `size` columns."""
    if len(order) % size:
        return False
    runs = order.reshape(-1, size)
    return bool((runs == runs[:, :1] // size * size + np.arange(size)).all())
