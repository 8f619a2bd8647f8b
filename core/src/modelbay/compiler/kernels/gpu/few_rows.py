"""A matrix times up to 16 rows on the tensor cores, as in decoding: reading it is all that counts.

A block has one panel, or a gate's and a value's. Its warps share the sum along the inputs, and
their parts meet in shared memory at the end.
"""

from modelbay.compiler.kernels.builder import Value, let, minimum, select, when
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.fragments import TILE, Warp, Weights, if_any_in
from modelbay.compiler.kernels.gpu.ir import (
    WARP,
    Register,
    barrier,
    both,
    ceil_div,
    launch,
    load_vector,
    local,
    loop,
    real,
    shared,
    spread,
    store,
    store_vector,
    unrolled,
    word,
)
from modelbay.compiler.kernels.gpu.operands import Batch, Batches, Operands, Output
from modelbay.compiler.kernels.gpu.overlap import wait_for_inputs
from modelbay.quantization.panels import Section
from modelbay.quantization.records import PANEL, block_records, block_words
from modelbay.target import Gpu
from modelbay.target.gpu import OVERLAP

TUNE = {
    "warps": 0,
    "depth": 0,
    "ahead": 16 << 20,
    "together": 0,
    "busy": 2048,
    "fence": 1,
    "roll": 0,
}


def few_rows(gpu: Gpu, operands: Operands, height: int, batches: Batches) -> None:
    sides = operands.packing.sides
    together = max(sides, TUNE["together"])
    warps, width = _warps(gpu, operands, together, height), together * PANEL
    extents = ceil_div(operands.panels, together), batches.count
    with launch(warps * WARP, *extents) as (thread, block, number):
        partial = shared(warps * height * width)
        if batches.routed:
            wait_for_inputs(gpu)
        batch, lane, own = batches.find(number), let(thread % WARP), let(thread // WARP)
        first = let(block * together)
        outputs = [
            Output(operands, batch, first // sides + n, lane) for n in range(together // sides)
        ]
        if gpu.has(OVERLAP) and TUNE["ahead"]:
            with when(thread < together):
                _prefetch(operands, batch, minimum(first + thread, operands.panels - 1))
        if not batches.routed:
            wait_for_inputs(gpu)
        warp = Warp(gpu, operands, batch, lane, (together, height // TILE))
        for section in operands.packing.sections:
            with if_any_in(operands, section, first, together):
                _add_section(warp, section, first, own, warps)
        with unrolled(warp.tiles) as tile, unrolled(together) as panel:
            for row in (0, 1):
                line = (own * height + tile * TILE + warp.part * 2 + row) * together + panel
                store_vector(
                    partial, line * (PANEL // 4) + warp.quad, warp.four_sums(tile, panel, row)
                )
        barrier()

        def total(row: Value, panel: int) -> Value:
            whole = Register(real(0))
            with unrolled(warps) as other:
                whole.add(partial[(other * height + row) * width + panel * PANEL + lane])
            return let(whole.get())

        with spread(height, own, warps) as row, when(row < batch.count):
            for n, output in enumerate(outputs):
                totals = [total(row, n * sides + side) for side in range(sides)]
                output.finish(row, lambda _: totals)  # noqa: B023


def _warps(gpu: Gpu, operands: Operands, together: int, height: int) -> int:
    """Few panels need many warps each."""
    most = min(gpu.threads // WARP, gpu.shared_bytes // (height * together * PANEL * 4))
    useful = min(
        most,
        operands.packing.groups,
        TUNE["warps"] or max(4, TUNE["busy"] * together // operands.panels),
    )
    return 1 << useful.bit_length() - 1


def _prefetch(operands: Operands, batch: Batch, panel: Value) -> None:
    """As much of a panel as the cache holds for each."""
    place = operands.place(batch, panel)
    for section in operands.packing.sections:
        words = min(section.panel_words, TUNE["ahead"] // 4 // operands.panels) // 4 * 4
        with place.if_in(section):
            start = section.start + place.record(section, -section.skipped)[0] * block_words(
                section.format
            )
            ptx.prefetch_run(operands.matrix, start, max(words, 4))


def _add_section(warp: Warp, section: Section, first: Value, own: Value, warps: int) -> None:
    x, groups = warp.operands.x, warp.operands.packing.groups
    depth = TUNE["depth"] or max(1, 16 // (section.format.bits * warp.panels))
    depth = min(depth, ceil_div(groups, warps))
    weights, inputs = Weights(warp, section, first, depth), local(depth * warp.tiles * 4, "uint32")
    sources = local(warp.tiles, "int32")
    with unrolled(warp.tiles) as tile:
        store(sources, tile, warp.batch.source_of(tile * TILE + warp.quad))
    with loop(ceil_div(groups - own * depth, warps * depth)) as step:
        with unrolled(depth) as slot:
            wanted = let((step * warps + own) * depth + slot)
            group = let(minimum(wanted, groups - 1)) if groups % depth else wanted
            weights.load(slot, group)
            with unrolled(warp.tiles) as tile:
                words = load_vector(x.buffer, x.part(sources[tile], group, warp.part))
                for n, each in enumerate(words):
                    each = select(wanted < groups, each, word(0)) if groups % depth else each
                    store(inputs, (slot * warp.tiles + tile) * 4 + n, each)
        if TUNE["roll"]:
            each = block_words(section.format) // block_records(section.format) // 4 * 4
            later = let(((step + TUNE["roll"]) * warps + own) * depth)
            with when(both(later + depth <= groups, warp.quad * 4 + warp.part < warp.panels)):
                place = warp.operands.place(
                    warp.batch, minimum(first + warp.part, warp.operands.panels - 1)
                )
                with place.if_in(section):
                    start = section.start + place.record(section, -section.skipped)[
                        0
                    ] * block_words(section.format)
                    ptx.prefetch_run(warp.operands.matrix, start + later * each, depth * each)
        if TUNE["fence"]:
            ptx.keep_order()
        with unrolled(depth) as slot:
            weights.unpack(slot)
            weights.multiply(
                lambda tile: [inputs[(slot * warp.tiles + tile) * 4 + n] for n in range(4)]
            )
