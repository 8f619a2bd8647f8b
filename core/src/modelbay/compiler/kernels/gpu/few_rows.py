"""A matrix times 8 or 16 rows on tensor cores. This is decode, bound by memory bandwidth.

A block has one panel, or a gate's and a value's. Its warps split the inputs between them, and their
partial sums are reduced in shared memory at the end.
"""

from modelbay.compiler.kernels.builder import Value, let, minimum, select, when
from modelbay.compiler.kernels.gpu.decode import QUADS
from modelbay.compiler.kernels.gpu.fragments import TILE, Warp, WeightFragments, if_any_in
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    GpuRegister,
    barrier,
    ceil_div,
    launch,
    load_vector,
    local,
    loop,
    real,
    shared,
    store,
    store_vector,
    strided_loop,
    unrolled,
    word,
)
from modelbay.compiler.kernels.gpu.operands import Operands, OutputLane, RowTiles
from modelbay.compiler.kernels.gpu.overlap import wait_for_inputs
from modelbay.quantization.panels import Section
from modelbay.quantization.records import PANEL, block_records
from modelbay.target import Gpu

_BUSY_WARPS = 2048
"""A launch with fewer warps than this cannot hide a large card's memory latency."""
_STEP_WORDS = 8
"""The words of codes that a thread loads in a step, while it multiplies the previous step's."""


def few_rows(gpu: Gpu, operands: Operands, height: int, batches: RowTiles) -> None:
    sides, warps = operands.packing.sides, _warps(gpu, operands, height)
    with launch(warps * WARP, operands.packing.columns, batches.count) as (thread, column, number):
        partial = shared(warps * height * sides * PANEL)
        if batches.routed:
            wait_for_inputs(gpu)
        batch, lane, own = batches.find(number), let(thread % WARP), let(thread // WARP)
        output = OutputLane(operands, batch, column, lane)
        warp = Warp(gpu, operands, batch, lane, (sides, height // TILE))
        for section in operands.packing.sections:
            with if_any_in(operands, section, column * sides, sides):
                _add_section(warp, section, let(column * sides), own, warps)
        with unrolled(warp.tiles) as tile, unrolled(sides) as side:
            for row in (0, 1):
                line = (own * height + tile * TILE + warp.part * 2 + row) * sides + side
                store_vector(partial, line * QUADS + warp.quad, warp.four_sums(tile, side, row))
        barrier()

        with strided_loop(height, own, warps) as row, when(row < batch.count):
            totals = [GpuRegister(real(0)) for _ in range(sides)]
            with unrolled(warps) as other:
                for side, total in enumerate(totals):
                    total.add(partial[((other * height + row) * sides + side) * PANEL + lane])
            output.finish(row, lambda _: [total.get() for total in totals])


def _warps(gpu: Gpu, operands: Operands, height: int) -> int:
    """Warps per block: more if there are few columns."""
    packing = operands.packing
    most = min(gpu.threads // WARP, gpu.shared_bytes // (height * packing.sides * PANEL * 4))
    useful = min(most, packing.groups, max(4, _BUSY_WARPS // packing.columns))
    return 1 << useful.bit_length() - 1


def _add_section(warp: Warp, section: Section, first: Value, own: Value, warps: int) -> None:
    """Accumulate warp number `own`'s share of a section, with double-buffered loads."""
    x, groups, format = warp.operands.x, warp.operands.packing.groups, section.format
    records, words = block_records(format), min(format.bits, max(format.bits // 4, 1) * 4)
    depth = max(1, _STEP_WORDS // (words * warp.panels))
    depth = 1 << min(depth, ceil_div(groups, warps)).bit_length() - 1
    # Records that lie in one block share their address, and the block's scales.
    aligned = groups % depth == 0 and (
        records == 1 or records % depth == section.skipped % depth == 0
    )
    weights = WeightFragments(warp, section, first, 2 * depth, scale_sums=True)
    sources, inputs = local(warp.tiles, "int32"), local(2 * depth * warp.tiles * 4, "uint32")
    steps = let(ceil_div(groups - own * depth, warps * depth))

    def load_weights(step: Value, into: Value) -> None:
        start = let((step * warps + own) * depth)
        with unrolled(depth) as n:
            if aligned:
                weights.load(into * depth + n, start, n)
            else:
                weights.load(into * depth + n, let(minimum(start + n, groups - 1)))

    def load_inputs(step: Value, into: Value) -> None:
        with unrolled(depth) as n, unrolled(warp.tiles) as tile:
            group = (step * warps + own) * depth + n
            at = x.part(
                sources[tile], minimum(group, groups - 1) if groups % depth else group, warp.part
            )
            for k, each in enumerate(load_vector(x.buffer, at)):
                each = select(group < groups, each, word(0)) if groups % depth else each
                store(inputs, ((into * depth + n) * warp.tiles + tile) * 4 + k, each)

    with when(steps > 0):
        load_weights(0, 0)
    wait_for_inputs(warp.gpu)
    with unrolled(warp.tiles) as tile:
        store(sources, tile, warp.batch.source_of(tile * TILE + warp.quad))
    with when(steps > 0):
        load_inputs(0, 0)
    with loop(ceil_div(steps, 2)) as turn, unrolled(2) as stage:
        step = let(turn * 2 + stage)
        with when(step + 1 < steps):
            load_weights(step + 1, 1 - stage)
            load_inputs(step + 1, 1 - stage)
        with when(step < steps), unrolled(depth) as n:
            slot = stage * depth + n
            weights.unpack(slot)
            weights.multiply(
                lambda tile: [inputs[(slot * warp.tiles + tile) * 4 + k] for k in range(4)]
            )
