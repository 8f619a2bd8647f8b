"""Split-KV attention for decode, as in Flash-Decoding.

Several blocks share a token's context. Each stores its partial softmax, and another launch merges
them.
"""

from collections.abc import Callable, Sequence

from modelbay.compiler.kernels.builder import Value, let, maximum, minimum, when
from modelbay.compiler.kernels.gpu.functions import exp, select_float
from modelbay.compiler.kernels.gpu.ir import (
    GpuRegister,
    ceil_div,
    for_each,
    local,
    loop,
    real,
    scratch,
    store,
    unrolled,
)
from modelbay.compiler.kernels.gpu.pages import GpuPageTable
from modelbay.compiler.kernels.gpu.rows import GpuRows
from modelbay.compiler.kernels.gpu.softmax import MASKED, GpuScoreParams
from modelbay.target import PAGE

State = Sequence[Value]
"""A partial softmax: one dimension's weighted sum, the highest score, and the total weight."""
_MOST, _AT_ONCE = 64, 16


def merge_states(count: Value, state_of: Callable[[Value], State]) -> State:
    """Merge `count` partial softmaxes. Several are loaded at once, to hide the latency."""
    value, peak, total = GpuRegister(real(0)), GpuRegister(real(MASKED)), GpuRegister(real(0))
    at_once = count if isinstance(count, int) else _AT_ONCE
    with loop(ceil_div(count, at_once)) as step:
        states, before = local(3 * at_once), let(peak.get())
        with unrolled(at_once) as n:
            for field, each in enumerate(state_of(minimum(step * at_once + n, count - 1))):
                store(states, 3 * n + field, each)
            peak.set(maximum(peak.get(), states[3 * n + 1]))
        rescale = let(exp(let(before - peak.get())))
        value.set(value.get() * rescale)
        total.set(total.get() * rescale)
        with unrolled(at_once) as n:
            weight = exp(let(states[3 * n + 1] - peak.get()))
            weight = let(select_float(step * at_once + n < count, weight, real(0)))
            value.add(states[3 * n] * weight)
            total.add(states[3 * n + 2] * weight)
    return value.get(), peak.get(), total.get()


class Splits:
    """The partial softmaxes of every row, head and split, in device memory."""

    def __init__(self, cache: GpuPageTable, rows: Value, pages: int, wanted: Value) -> None:
        """Plan up to `wanted` splits per row, but no more than one for every `pages` pages."""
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

    def merge(self, scoring: GpuScoreParams, out: GpuRows) -> None:
        size = self._attend.value_dim
        with for_each(self._rows, self._attend.heads, size) as (row, head, dim):
            value, peak, total = merge_states(
                self.count, lambda n: [self._states[at] for at in self._places(row, head, n, dim)]
            )
            out.store(row, let(head * size + dim), value / scoring.total(total, peak, head))

    def _places(self, row: Value, head: Value, split: Value, dim: Value) -> list[Value]:
        at = ((row * self._attend.heads + head) * self.count + split) * self._stride
        return [at + dim, at + self._stride - 2, at + self._stride - 1]
