"""The FP8 arithmetic of `tiles.py`, on NVIDIA's tensor cores. Sums stay in float32.

Each group of a row's inputs is scaled to fill E4M3's range. The FP8 codes are multiplied as they
are, and the scales of the inputs and the weights are applied to the group's sum.
"""

import contextlib
from collections.abc import Iterator

from modelbay.compiler.kernels.builder import Value, let, maximum, when
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.decode import QUADS, WeightPatch, code_unit
from modelbay.compiler.kernels.gpu.ir import WARP, real, shared, store, unrolled, zeros
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS
from modelbay.quantization.formats import E4M3, Format
from modelbay.quantization.records import PANEL

_E4M3_LARGEST = 448
_STRIDE = 8 + 4  # A line of 8 words, padded so that a warp's words lie in 32 different banks.


class Float8Tile:
    """A block's tile in FP8. Each warp accumulates 32 rows by 16 outputs of both panels."""

    def __init__(self, thread: Value, format: Format) -> None:
        self._kind, self._unit = "e4m3" if format == E4M3 else "e5m2", real(code_unit(format))
        self._inputs = shared(TILE_ROWS * _STRIDE, "uint32")
        self._weights = shared(2 * PANEL * _STRIDE, "uint32")
        self._row_scales, self._column_scales = shared(TILE_ROWS), shared(2 * PANEL)
        self._sums = zeros(2 * 4 * 4)
        self._g, self._t = let(thread % WARP // 4), let(thread % 4)
        self._row, self._column = let(thread // (2 * WARP) * 32), let(thread // WARP % 2 * 16)

    def put_weights(self, side: Value, quad: Value, run: Value, weights: WeightPatch) -> None:
        for output, (codes, scale) in enumerate(
            zip(weights.codes, weights.scales or (), strict=True)
        ):
            column = let(side * PANEL + output * QUADS + quad)  # Neighbours write to other banks.
            with when(run == 0):
                store(self._column_scales, column, scale / self._unit)
            four = ptx.pack_four(self._kind, [code * self._unit for code in codes])
            store(self._weights, column * _STRIDE + run, four)

    def put_inputs(self, row: Value, run: Value, values: list[Value]) -> None:
        top = real(1e-30)
        for value in values:
            top = let(maximum(top, maximum(value, real(0) - value)))
        for distance in (1, 2, 4):  # The threads that hold the rest of the row's group.
            top = let(maximum(top, ptx.exchange(top, distance)))
        with when(run == 0):
            store(self._row_scales, row, top / real(_E4M3_LARGEST))
        factor = let(real(_E4M3_LARGEST) / top)
        four = ptx.pack_four("e4m3", [value * factor for value in values])
        store(self._inputs, row * _STRIDE + run, four)

    def multiply(self) -> None:
        with unrolled(2) as down, unrolled(4) as across:
            row, t = let(self._row + down * 16 + self._g), self._t
            column = let(across // 2 * PANEL + self._column + across % 2 * 8)
            words = [self._inputs[(row + r) * _STRIDE + t + w] for w in (0, 4) for r in (0, 8)]
            words += [self._weights[(column + self._g) * _STRIDE + t + w] for w in (0, 4)]
            place, group = (down * 4 + across) * 4, zeros(4)
            ptx.multiply_add(("e4m3", self._kind), group, 0, words)
            for n in range(4):
                scale = self._row_scales[row + n // 2 * 8]
                scale *= self._column_scales[column + t * 2 + n % 2]
                store(self._sums, place + n, self._sums[place + n] + group[n] * scale)

    @contextlib.contextmanager
    def results(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        with unrolled(2) as down, unrolled(2) as across, unrolled(4) as n:
            sums = [self._sums[(down * 4 + side * 2 + across) * 4 + n] for side in (0, 1)]
            column = let(self._column + across * 8 + self._t * 2 + n % 2)
            lane = let(column % QUADS * 4 + column // QUADS)
            yield let(self._row + down * 16 + n // 2 * 8 + self._g), lane, sums
