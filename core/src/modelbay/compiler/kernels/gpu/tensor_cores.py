"""The arithmetic of `tiles.py` on NVIDIA's tensor cores. Sums stay in float32.

Operands are rounded to 16 bits. With FP8 weights, a row's group of inputs is instead scaled to
fill E4M3's range, the codes are multiplied as they are, and both scales apply to the group's sum.
"""

import contextlib
from collections.abc import Iterator

from modelbay.compiler.kernels.builder import Buffer, Value, let, maximum, when
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.decode import QUADS, Run, code_unit
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    real,
    shared,
    store,
    store_vector,
    unrolled,
    zeros,
)
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS
from modelbay.quantization.formats import BFLOAT16, E4M3, E5M2, FLOAT32
from modelbay.quantization.panels import Packing
from modelbay.quantization.records import PANEL
from modelbay.target import Gpu
from modelbay.target.gpu import FLOAT8, TENSOR_CORES

_E4M3_LARGEST = 448


def operand_kinds(gpu: Gpu, packing: Packing) -> tuple[str, str] | None:
    """PTX's names for the types of the inputs and the weights; `None` to stay in float32."""
    formats = packing.formats
    if formats == [BFLOAT16] and gpu.has(TENSOR_CORES):
        return "bf16", "bf16"
    if FLOAT32 in formats or BFLOAT16 in formats or not gpu.has(TENSOR_CORES):
        return None
    if formats in ([E4M3], [E5M2]) and gpu.has(FLOAT8):
        return "e4m3", "e4m3" if formats == [E4M3] else "e5m2"
    return "f16", "f16"


class TensorCores:
    """A warp has the sums of 32 rows, for 16 outputs of both panels."""

    def __init__(self, thread: Value, packing: Packing, kinds: tuple[str, str]) -> None:
        self._kinds, self._scaled = kinds, kinds[0] == "e4m3"
        self._unit = code_unit(packing.formats[0])
        self._words = 8 if self._scaled else 16
        self._stride = self._words + 4  # So that a warp's words lie in 32 different banks.
        self._inputs = shared(TILE_ROWS * self._stride, "uint32")
        self._weights = shared(2 * PANEL * self._stride, "uint32")
        if self._scaled:
            self._row_scales, self._column_scales = shared(TILE_ROWS), shared(2 * PANEL)
        self._sums = zeros(2 * 4 * 4)
        self._g, self._t = let(thread % WARP // 4), let(thread % 4)
        self._row, self._column = let(thread // (2 * WARP) * 32), let(thread // WARP % 2 * 16)

    def put_weights(self, side: Value, quad: Value, run: Value, weights: Run) -> None:
        for output, values in enumerate(weights.codes if self._scaled else weights.weights()):
            column = let(side * PANEL + output * QUADS + quad)  # Neighbours write to other banks.
            if self._scaled and weights.scales:
                values = [code * real(self._unit) for code in values]
                with when(run == 0):
                    store(self._column_scales, column, weights.scales[output] / real(self._unit))
            self._put(self._weights, column, run, self._kinds[1], values)

    def put_inputs(self, row: Value, run: Value, values: list[Value]) -> None:
        if self._scaled:
            top = real(1e-30)
            for value in values:
                top = let(maximum(top, maximum(value, real(0) - value)))
            for distance in (1, 2, 4):  # The threads that hold the rest of the row's group.
                top = let(maximum(top, ptx.exchange(top, distance)))
            with when(run == 0):
                store(self._row_scales, row, top / real(_E4M3_LARGEST))
            factor = let(real(_E4M3_LARGEST) / top)
            values = [value * factor for value in values]
        self._put(self._inputs, row, run, self._kinds[0], values)

    def _put(self, tile: Buffer, line: Value, run: Value, kind: str, values: list[Value]) -> None:
        if self._scaled:
            words = [ptx.pack_four(kind, values)]
        else:
            words = [ptx.pack_pair(kind, *values[:2]), ptx.pack_pair(kind, *values[2:])]
        store_vector(tile, line * (self._stride // len(words)) + run, words)

    def multiply(self) -> None:
        with unrolled(self._words // 8) as step, unrolled(2) as down, unrolled(4) as across:
            row = let(self._row + down * 16 + self._g)
            column = let(across // 2 * PANEL + self._column + across % 2 * 8)
            at, stride = let(step * 8 + self._t), self._stride
            words = [self._inputs[(row + r) * stride + at + w] for w in (0, 4) for r in (0, 8)]
            words += [self._weights[(column + self._g) * stride + at + w] for w in (0, 4)]
            place = (down * 4 + across) * 4
            if not self._scaled:
                ptx.multiply_add(self._kinds, self._sums, place, words)
                return
            group = zeros(4)
            ptx.multiply_add(self._kinds, group, 0, words)
            for n in range(4):
                scale = self._row_scales[row + n // 2 * 8]
                scale *= self._column_scales[column + self._t * 2 + n % 2]
                store(self._sums, place + n, self._sums[place + n] + group[n] * scale)

    @contextlib.contextmanager
    def results(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        with unrolled(2) as down, unrolled(2) as across, unrolled(4) as n:
            sums = [self._sums[(down * 4 + side * 2 + across) * 4 + n] for side in (0, 1)]
            column = let(self._column + across * 8 + self._t * 2 + n % 2)
            lane = let(column % QUADS * 4 + column // QUADS)
            yield let(self._row + down * 16 + n // 2 * 8 + self._g), lane, sums
