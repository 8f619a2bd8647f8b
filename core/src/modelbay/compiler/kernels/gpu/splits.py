"""In decoding, blocks share a token's context. Each keeps its softmax, and a launch merges them."""

from collections.abc import Callable, Sequence

from modelbay.compiler.kernels.builder import Value, let, maximum, minimum, when
from modelbay.compiler.kernels.gpu.functions import exp
from modelbay.compiler.kernels.gpu.ir import (
    Register,
    ceil_div,
    for_each,
    loop,
    real,
    scratch,
    store,
)
from modelbay.compiler.kernels.gpu.pages import Cache
from modelbay.compiler.kernels.gpu.rows import Rows
from modelbay.compiler.kernels.gpu.softmax import HIDDEN, Scoring
from modelbay.target import PAGE

State = Sequence[Value]
"""Of a softmax over some positions: one dimension's sum, the peak, and the weights' total."""
_MOST = 64


def merged(count: Value, state_of: Callable[[Value], State]) -> State:
    value, peak, total = Register(real(0)), Register(real(HIDDEN)), Register(real(0))
    with loop(count) as n:
        peak.set(maximum(peak.get(), state_of(n)[1]))
    with loop(count) as n:
        own_value, own_peak, own_total = state_of(n)
        weight = let(exp(let(own_peak - peak.get())))
        value.add(own_value * weight)
        total.add(own_total * weight)
    return value.get(), peak.get(), total.get()


class Splits:
    def __init__(self, cache: Cache, rows: Value, pages: int, wanted: Value) -> None:
        """Up to `wanted` blocks for each row, where each can have so many `pages`."""
        self._attend, self._rows, window = cache.attend, rows, cache.attend.window
        most = min(_MOST, ceil_div(ceil_div(window, PAGE) + 1, pages)) if window else _MOST
        self.count = let(minimum(minimum(ceil_div(cache.table_width, pages), most), wanted))
        self._stride = self._attend.value_dim + 2
        self._states = scratch(rows * self._attend.heads * self.count * self._stride)

    def keep(self, row: Value, head: Value, split: Value, dim: Value, state: State) -> None:
        value, *others = self._places(row, head, split, dim)
        store(self._states, value, state[0])
        with when(dim == 0):
            for place, each in zip(others, state[1:], strict=True):
                store(self._states, place, each)

    def merge(self, scoring: Scoring, out: Rows) -> None:
        size = self._attend.value_dim
        with for_each(self._rows, self._attend.heads, size) as (row, head, dim):
            value, peak, total = merged(
                self.count, lambda n: [self._states[at] for at in self._places(row, head, n, dim)]
            )
            out.store(row, let(head * size + dim), value / scoring.total(total, peak, head))

    def _places(self, row: Value, head: Value, split: Value, dim: Value) -> list[Value]:
        at = ((row * self._attend.heads + head) * self.count + split) * self._stride
        return [at + dim, at + self._stride - 2, at + self._stride - 1]
