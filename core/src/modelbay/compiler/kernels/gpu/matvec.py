"""A matrix times a few rows without tensor cores. This is decode, bound by memory bandwidth.

A block has one panel, or a gate's and a value's. Its warps take the records in turn, each weight is
dequantized in a register and used at once, and the sums are reduced in shared memory.
"""

import contextlib

from modelbay.compiler.kernels.builder import Buffer, let, when
from modelbay.compiler.kernels.gpu.decode import PARTS, QUADS, ShareDecoder, ThreadShare
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    GpuRegister,
    barrier,
    ceil_div,
    dot,
    launch,
    local,
    loop,
    real,
    shared,
    store,
    store_vector,
    unrolled,
    zeros,
)
from modelbay.compiler.kernels.gpu.operands import Operands, OutputLane, RowTiles
from modelbay.quantization.panels import Section
from modelbay.quantization.records import PANEL
from modelbay.target import Gpu

HEIGHT = 4
"""The most rows that share one unpacking of the weights."""
_BUSY_WARPS = 4096  # About as many as a large card needs, to keep its memory busy.


def matvec(gpu: Gpu, operands: Operands, height: int, batches: RowTiles) -> None:
    together, groups = operands.packing.sides, operands.packing.groups
    warps, columns = _warps(gpu, operands), operands.panels // together
    threads, ways = warps * WARP, warps // together
    steps = ceil_div(groups, ways)
    # Several records at once give a thread more loads in flight.
    at_once = next(n for n in (4, 2, 1) if steps % n == 0 and n * height <= 4)
    with launch(threads, columns, batches.count) as (thread, column, number):
        partial = shared(height * threads * 4)
        batch, sources, sums = batches.find(number), local(height, "int32"), zeros(height * 4)
        with unrolled(height) as row:
            store(sources, row, batch.source_of(row))
        quad, part = let(thread % QUADS), let(thread // QUADS % PARTS)
        way = let(thread // WARP % ways)
        place = operands.place(batch, column * together + thread // (WARP * ways))
        for section in operands.packing.sections:
            with place.if_in(section), loop(steps // at_once) as step, unrolled(at_once) as turn:
                group = let((step * at_once + turn) * ways + way)
                with when(group < groups) if groups % ways else contextlib.nullcontext():
                    own = ThreadShare(gpu, operands.matrix, place, group, quad, part)
                    _add_record(operands, own, section, sources, sums, height)
        with unrolled(height) as row:
            store_vector(partial, row * threads + thread, [sums[row * 4 + n] for n in range(4)])
        barrier()

        row, lane = let(thread // PANEL), let(thread % PANEL)
        with when(row < batch.count):
            totals = [GpuRegister(real(0)) for _ in range(together)]
            with loop(ways * PARTS) as share:
                for side, total in enumerate(totals):
                    total.add(partial[((row * warps + side * ways) * PARTS + share) * PANEL + lane])
            sums = [total.get() for total in totals]
            OutputLane(operands, batch, column, lane).finish(row, lambda _: sums)


def _warps(gpu: Gpu, operands: Operands) -> int:
    """Warps per block: more if there are few panels.

    The number does not depend on the tile's height, so neither does the order of summation.
    """
    together, groups = operands.packing.sides, operands.packing.groups
    most = min(gpu.threads // WARP, gpu.shared_bytes // (HEIGHT * WARP * 16))
    useful = min(most, groups * together, _BUSY_WARPS * together // operands.panels)
    return max(HEIGHT, 1 << max(useful, 1).bit_length() - 1)


def _add_record(
    operands: Operands,
    share: ThreadShare,
    section: Section,
    sources: Buffer,
    sums: Buffer,
    height: int,
) -> None:
    decoder = ShareDecoder(share, section)
    runs = [decoder.run(half) for half in (0, 1)]
    with unrolled(height) as row:
        xs = [
            operands.x.four(sources[row], share.group, half * PARTS + share.part) for half in (0, 1)
        ]
        for output in range(4):
            total = sums[row * 4 + output]
            codes = [run.codes[output] for run in runs]
            scales = [run.scales[output] for run in runs if run.scales]
            if not scales:
                total = dot(codes[0] + codes[1], xs[0] + xs[1], total)
            elif scales[0] is scales[1]:
                total += dot(codes[0] + codes[1], xs[0] + xs[1]) * scales[0]
            else:
                total = dot([dot(codes[0], xs[0]), dot(codes[1], xs[1])], scales, total)
            store(sums, row * 4 + output, total)
