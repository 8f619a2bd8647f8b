"""A matrix times many rows on tensor cores. This is prefill, bound by arithmetic.

A block has 64 rows, and two panels for each warp. The rows are copied to shared memory a few
pipeline stages ahead of their use. If that makes too few blocks, several split the inputs between
them (split-K), and a second launch adds their partial sums.
"""

import contextlib
import functools
from collections.abc import Callable

from modelbay.compiler.kernels.builder import (
    Buffer,
    Value,
    branch,
    let,
    maximum,
    minimum,
    select,
    when,
)
from modelbay.compiler.kernels.gpu import ptx
from modelbay.compiler.kernels.gpu.fragments import TILE, Warp, WeightFragments, if_any_in
from modelbay.compiler.kernels.gpu.ir import (
    BUSY_BLOCKS,
    WARP,
    GpuRegister,
    barrier,
    ceil_div,
    for_each,
    integer,
    launch,
    load_vector,
    local,
    loop,
    real,
    scratch,
    shared,
    store,
    store_vector,
    unrolled,
)
from modelbay.compiler.kernels.gpu.operands import TILE_ROWS, Operands, OutputLane, RowTiles
from modelbay.quantization.panels import Section
from modelbay.quantization.records import PANEL, block_records, block_words
from modelbay.target import Gpu

_WARPS, _PANELS = 4, 2
_RECORDS, _STAGES = 2, 3
"""A pipeline stage in shared memory holds `_RECORDS` records of each row."""
_AHEAD = 8
"""How many records ahead the weights are prefetched."""
_LINE = _WARPS * _PANELS * PANEL + 4
"""The stride in words between rows of results, padded to avoid bank conflicts."""


def many_rows(gpu: Gpu, operands: Operands, batches: RowTiles) -> None:
    sides, turns = operands.packing.sides, ceil_div(operands.packing.groups, _RECORDS)
    blocks, splits = ceil_div(operands.panels, _WARPS * _PANELS), integer(1)
    width, may_split = blocks * _WARPS * _PANELS * PANEL, turns >= 4 and not batches.routed
    if may_split:
        splits = let(maximum(minimum(BUSY_BLOCKS // (blocks * batches.count), turns // 2), 1))
        parts = scratch(select(splits > 1, splits * batches.count * TILE_ROWS * width, integer(1)))

    with launch(_WARPS * WARP, blocks, batches.count, splits) as (thread, block, number, split):
        staged = shared(_STAGES * _RECORDS * TILE_ROWS * 16, "uint32")
        results = shared(TILE * _LINE)
        batch, lane, own = batches.find(number), let(thread % WARP), let(thread // WARP)
        with when(batch.count > 0):
            warp = Warp(gpu, operands, batch, lane, (_PANELS, TILE_ROWS // TILE))
            first = let((block * _WARPS + own) * _PANELS)
            span = let(turns * split // splits), let(turns * (split + 1) // splits)
            for section in operands.packing.sections:
                with if_any_in(operands, section, block * _WARPS * _PANELS, _WARPS * _PANELS):
                    _add_section(warp, section, first, thread, staged, span)

            outputs = [
                OutputLane(operands, batch, first // sides + n, lane)
                for n in range(_PANELS // sides)
            ]
            with loop(ceil_div(batch.count, TILE)) as tile:
                read = _transpose_sums(warp, tile, results, own, lane)

                def sums(column: int, row: Value) -> list[Value]:
                    return [read(row, column * sides + side) for side in range(sides)]

                def finish() -> None:
                    for column, output in enumerate(outputs):
                        output.finish(tile * TILE, functools.partial(sums, column), TILE)

                def keep() -> None:
                    with unrolled(TILE) as row, unrolled(_PANELS) as panel:
                        line = (number * TILE_ROWS + tile * TILE + row) * splits + split
                        store(
                            parts, line * width + (first + panel) * PANEL + lane, read(row, panel)
                        )

                branch(splits == 1, finish, keep) if may_split else finish()

    if may_split:
        with when(splits > 1):
            _reduce_splits(operands, batches, parts, splits, width)


def _add_section(
    warp: Warp,
    section: Section,
    first: Value,
    thread: Value,
    staged: Buffer,
    span: tuple[Value, Value],
) -> None:
    """Accumulate one section. `span` is the range of iterations; each takes one stage's records."""
    operands, (begin, end) = warp.operands, span
    x, groups, at_once = operands.x, operands.packing.groups, _WARPS * WARP // (4 * _RECORDS)
    part, record, row = let(thread % 4), let(thread // 4 % _RECORDS), let(thread // (4 * _RECORDS))
    sources = local(TILE_ROWS // at_once, "int32")
    with unrolled(TILE_ROWS // at_once) as n:
        store(sources, n, warp.batch.source_of(n * at_once + row))

    def place(turn: Value, record: Value, row: Value, part: Value) -> Value:
        return ((turn % _STAGES * _RECORDS + record) * TILE_ROWS + row) * 4 + part

    def stage(turn: Value) -> None:
        group = let(minimum(turn * _RECORDS + record, groups - 1))
        with when(turn < end), unrolled(TILE_ROWS // at_once) as n:
            to = place(turn, record, n * at_once + row, part)
            ptx.begin_copy(staged, to * 4, x.buffer, x.part(sources[n], group, part) * 4)
        ptx.commit_copies()

    weights = WeightFragments(warp, section, first, 1)
    with unrolled(_STAGES - 1) as ahead:
        stage(let(begin + ahead))
    weights.load(0, let(begin * _RECORDS))
    with loop(end - begin) as step:
        turn = let(begin + step)
        ptx.await_copies(_STAGES - 2)
        barrier()
        stage(let(turn + _STAGES - 1))
        _prefetch(warp, section, first, turn * _RECORDS + _AHEAD, _RECORDS, thread % WARP)
        with unrolled(_RECORDS) as n:
            group = let(turn * _RECORDS + n)
            with when(group < groups) if groups % _RECORDS else contextlib.nullcontext():
                weights.unpack(0)
                weights.load(0, let(minimum(group + 1, groups - 1)))
                weights.multiply(
                    lambda tile: load_vector(
                        staged, place(turn, n, tile * TILE + warp.quad, warp.part)
                    )
                )
    barrier()


def _prefetch(
    warp: Warp, section: Section, first: Value, group: Value, count: int, lane: Value
) -> None:
    """Prefetch about `count` records from `group` on. Half of the warp takes each panel."""
    operands, format = warp.operands, section.format
    each = block_words(format) // block_records(format)
    place = operands.place(
        warp.batch, minimum(first + lane // 16 % warp.panels, operands.panels - 1)
    )
    with place.if_in(section), unrolled(ceil_div(count * each, 16 * 32)) as n:
        start = section.start + place.record(section, -section.skipped)[0] * block_words(format)
        word = (
            minimum((n * 16 + lane % 16) * 32, count * each - 1) + (group + section.skipped) * each
        )
        ptx.prefetch(operands.matrix, start + minimum(word, section.panel_words - 1))


def _transpose_sums(
    warp: Warp, tile: Value, results: Buffer, own: Value, lane: Value
) -> Callable[[Value, Value], Value]:
    """Pass a tile's sums through shared memory, so that each thread has one output of every row and
    panel. Returns a function from (row, panel) to that sum."""
    barrier()
    # Registers cannot be indexed at run time, so this tests for each tile in turn.
    with unrolled(warp.tiles) as each, when(each == tile), unrolled(warp.panels) as panel:
        for row in (0, 1):
            at = (warp.part * 2 + row) * (_LINE // 4) + (own * warp.panels + panel) * (PANEL // 4)
            store_vector(results, at + warp.quad, warp.four_sums(each, panel, row))
    barrier()
    return lambda row, panel: results[row * _LINE + (own * warp.panels + panel) * PANEL + lane]


def _reduce_splits(
    operands: Operands, batches: RowTiles, parts: Buffer, splits: Value, width: int
) -> None:
    """The second launch of split-K: add the partial sums, and run the epilogue."""
    packing = operands.packing
    with for_each(batches.count, TILE_ROWS, packing.columns, PANEL) as (number, row, column, lane):
        batch = batches.find(number)
        with when(row < batch.count):
            totals = [GpuRegister(real(0)) for _ in range(packing.sides)]
            with loop(splits) as split:
                line = ((number * TILE_ROWS + row) * splits + split) * width
                for side, total in enumerate(totals):
                    total.add(parts[line + (column * packing.sides + side) * PANEL + lane])
            sums = [total.get() for total in totals]
            OutputLane(operands, batch, column, lane).finish(row, lambda _: sums)
