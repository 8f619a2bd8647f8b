"""Tensor parallelism: while a shard is traced, the layers that can be split emit only their part.

A layer's own attributes stay whole, so whatever a plugin builds from them is whole and right.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from tvm import relax
from tvm.relax.frontend.nn import Parameter, Tensor, op

from modelbay.manifest import JOIN_SHARDS, SUM_SHARDS, Cut, ParameterInfo, share_of

Span = tuple[int, int]
_current: contextvars.ContextVar["Shard | None"] = contextvars.ContextVar("shard", default=None)


@attrs.frozen(eq=False)
class Shard:
    rank: int
    count: int
    parameters: dict[relax.Var, ParameterInfo]
    """The model's; `part` adds to them."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def share(self, size: int) -> Span | None:
        """Its run of `size` outputs; `None` if they are too few for each shard to have some."""
        spans = [share_of(size, rank, self.count) for rank in range(self.count)]
        return spans[self.rank] if all(start < stop for start, stop in spans) else None

    def part(
        self, whole: Parameter, rows: Sequence[Span] | None = None, columns: Span | None = None
    ) -> Parameter:
        info = self.parameters[whole._expr]
        rows = rows or [(0, info.shape[0])]
        width = [columns[1] - columns[0]] if columns else info.shape[1:]
        shape = [sum(stop - start for start, stop in rows), *width]
        part = Parameter(shape, "float32")
        self.parameters[part._expr] = attrs.evolve(info, shape=shape, cut=Cut(rows, columns))
        return part


def current_shard() -> Shard | None:
    return _current.get()


def summed(x: Tensor) -> Tensor:
    """The sum of every shard's `x`."""
    return _collective(SUM_SHARDS, x, x.shape)


def joined(x: Tensor, width: int) -> Tensor:
    """Every shard's `share` of `width` columns, side by side."""
    return _collective(JOIN_SHARDS, x, [x.shape[0], width])


def widened(x: Tensor, before: int, after: int) -> Tensor:
    """With columns of zeros on either side."""
    return op.pad(x, [0, 0, before, after]) if before or after else x


def _collective(name: str, x: Tensor, shape: Sequence[Any]) -> Tensor:
    call = relax.call_dps_packed(name, (x._expr,), relax.TensorType(shape, "float32"))
    return Tensor(_expr=relax.BlockBuilder.current().emit(call))
